use std::sync::LazyLock;

use plait_text::Tokenizer;
use proptest::prelude::*;

use crate::{decode, fixture, seeded, tokenizer_of};

/// Those that neither normalise text nor put a space before it.
static LOSSLESS: LazyLock<[Tokenizer; 6]> = LazyLock::new(|| {
    [
        "gpt-2.gguf",
        "smollm.gguf",
        "glm4.gguf",
        "deepseek-v3.gguf",
        "gemma4.gguf",
        "rwkv/config.json",
    ]
    .map(|name| tokenizer_of(&fixture(name)))
});

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn plain_text_round_trips_without_control_tokens(text in r"([^▁]|[ a\n1]|<\|im_end\|>|<think>|@@){0,100}") {
        for tokenizer in &*LOSSLESS {
            let tokens = tokenizer.encode_text(&text).unwrap();
            prop_assert_eq!(&decode(tokenizer, &tokens), &text);
            prop_assert!(!tokens.iter().any(|&token| tokenizer.is_control(token)));
            prop_assert_eq!(&decode(tokenizer, &tokenizer.encode_raw(&text).unwrap()), &text);
        }
    }
}

/// Quadratic work would not finish here.
#[test]
fn long_runs_round_trip() {
    for tokenizer in &*LOSSLESS {
        for text in ["a", " ", "1"].map(|letter| letter.repeat(200_000)) {
            assert!(decode(tokenizer, &tokenizer.encode_text(&text).unwrap()) == text);
        }
    }
}

#[test]
fn padding_ids_have_no_bytes() {
    let tokenizer = &LOSSLESS[0];
    for token in [tokenizer.vocabulary_size() as u32, u32::MAX] {
        assert!(tokenizer.token_bytes(token).is_empty() && !tokenizer.is_control(token));
    }
}
