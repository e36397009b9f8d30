use std::fs;

use safetensors::Dtype;

use crate::{Desk, fixtures, read_capture};

#[test]
fn exact_logits_are_upstreams_for_every_fixture_and_chunk() {
    let desk = Desk::new();
    for path in fixtures().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        // A GGUF file is the conversion of the folder with its name.
        let expected = path.with_extension("").join("expected.safetensors");
        if !expected.exists() {
            continue;
        }
        let (tokens, logits) = read_capture(&expected);
        for chunk in [1, 13, usize::MAX] {
            let mut command =
                desk.command(&format!("capture --logits --out out --exact --chunk {chunk}"));
            assert!(command.arg(&path).arg("--tokens").arg(&expected).status().unwrap().success());
            let captured = read_capture(&desk.path("out"));
            assert_eq!((&captured.0, captured.1.len()), (&tokens, logits.len()));
            let close = captured.1.iter().zip(&logits).all(|(a, b)| (a - b).abs() < 1e-3);
            assert!(close, "{} at chunk {chunk}", path.display());
        }
    }
}

#[test]
fn each_rounding_flag_changes_the_logits_a_little() {
    let desk = Desk::new();
    let capture = |flags| {
        let line = "capture @qwen3 --tokens @qwen3/expected.safetensors --logits --out out --exact";
        desk.plait(&format!("{line} {flags}")).succeeds();
        read_capture(&desk.path("out")).1
    };
    let exact = capture("--kv f32");
    let error = |flags| {
        let squares: f32 = capture(flags).iter().zip(&exact).map(|(a, b)| (a - b).powi(2)).sum();
        squares / exact.iter().map(|logit| logit * logit).sum::<f32>()
    };
    assert_eq!(error("--device cpu"), 0.0);
    let errors = ["--kv f16", "--kv q8", "--quantize q8", "--quantize q4"].map(error);
    assert!(errors[0] > 0.0 && errors.is_sorted() && errors[3] < 0.2, "{errors:?}");
}

#[test]
fn text_is_tokenized_the_same_however_it_was_saved() {
    let desk = Desk::new();
    let capture = |text: &[u8]| {
        desk.write("text", text);
        desk.plait("capture @llama --text text --logits --out out").succeeds();
        read_capture(&desk.path("out"))
    };
    let clean = capture(b"1\n2\n");
    assert_eq!(clean.0.len(), 4);
    assert_eq!(capture(b"\xef\xbb\xbf1\r\n2\r\n"), clean);
}

#[test]
fn a_failure_leaves_the_old_file_and_no_other() {
    let desk = Desk::new();
    desk.write_damaged("model");
    desk.write("results/out", "old");
    desk.plait("capture model --tokens @llama/expected.safetensors --logits --out results/out")
        .refuses(&["model", "not finite"]);
    assert_eq!(fs::read(desk.path("results/out")).unwrap(), b"old");
    assert_eq!(desk.path("results").read_dir().unwrap().count(), 1);
}

#[test]
fn bad_tokens_are_named() {
    let desk = Desk::new();
    let capture = |name, shape: &[usize], tokens: &[i32]| {
        desk.write_tensors(
            "in.safetensors",
            &[(name, Dtype::I32, shape, bytemuck::cast_slice(tokens))],
        );
        desk.plait("capture @llama --tokens in.safetensors --logits --out out --context 3")
    };
    capture("tokens", &[1, 2], &[5, 6]).succeeds();
    capture("tokens", &[2], &[5, -1]).refuses(&["token -1", "in.safetensors", "272"]);
    capture("tokens", &[2], &[5, 272]).refuses(&["token 272"]);
    capture("tokens", &[2, 1], &[5, 6]).refuses(&["[2, 1]"]);
    capture("tokens", &[4], &[5; 4]).refuses(&["4 tokens", "context of 3"]);
    capture("tokens", &[0], &[]).refuses(&["empty"]);
    capture("ids", &[1], &[5]).refuses(&["in.safetensors", "`tokens`"]);
}

#[test]
fn the_output_never_replaces_an_input() {
    let desk = Desk::new();
    desk.copy_model("llama", "model", serde_json::json!({}));
    desk.write("text", "hello");
    for out in ["text", "./model/model.safetensors"] {
        let before = fs::read(desk.path(out)).unwrap();
        desk.plait(&format!("capture model --text text --logits --out {out}")).refuses(&[out]);
        assert_eq!(fs::read(desk.path(out)).unwrap(), before);
    }
}
