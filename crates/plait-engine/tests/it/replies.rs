use plait_engine::{Engine, Finish, Options, Request, Sampling, Sequence, Tokenizer, Usage};

use crate::{engine, every_model, model, tokens};

fn request(stop: &[&str]) -> Request {
    Request {
        sampling: Sampling { temperature: 1.0, presence_penalty: 0.5, ..Sampling::GREEDY },
        max_tokens: Some(12),
        stop: stop.iter().map(|&text| text.into()).collect(),
    }
}

fn answer(
    engine: &mut Engine,
    sequence: &mut Sequence,
    tokenizer: &Tokenizer,
    prompt: &[u32],
    request: &Request,
) -> (String, Usage, Finish) {
    let mut reply = engine.reply(sequence, tokenizer, prompt, request).unwrap();
    let mut whole = String::new();
    while let Some(text) = reply.next_text().unwrap() {
        whole += text;
    }
    (whole, reply.usage(), reply.finish().unwrap())
}

#[test]
fn a_reply_is_the_same_whatever_its_sequence_had_read() {
    let (prompt, request) = (tokens(30, 0), request(&[]));
    let parted = [&prompt[..10], &[5]].concat();
    for model in every_model() {
        let mut engine = engine(&model, &Options { step_rows: Some(16), ..Options::default() });
        let tokenizer = model.tokenizer().unwrap();
        let mut texts = Vec::new();
        for (earlier, reused) in [(&[][..], 0), (&prompt[..20], 20), (&prompt, 0), (&parted, 0)] {
            let mut sequence = engine.sequence();
            for chunk in earlier.chunks(16) {
                engine.step(&mut sequence, chunk, 0).unwrap();
            }
            let (text, usage, _) =
                answer(&mut engine, &mut sequence, &tokenizer, &prompt, &request);
            assert_eq!((usage.reused, usage.read), (reused, 30 - reused));
            texts.push((text, sequence.tokens().to_vec()));
        }
        assert!(texts.iter().all(|text| *text == texts[0]), "{texts:?}");
    }
}

#[test]
fn a_cancelled_prefill_keeps_its_work() {
    let (model, prompt, request) = (model("qwen3_5"), tokens(30, 0), request(&[]));
    let mut engine = engine(&model, &Options { step_rows: Some(8), ..Options::default() });
    let (tokenizer, mut sequence) = (model.tokenizer().unwrap(), engine.sequence());
    let mut cancelled = engine.reply(&mut sequence, &tokenizer, &prompt, &request).unwrap();
    assert_eq!(cancelled.next_text().unwrap(), Some(""));
    assert_eq!(answer(&mut engine, &mut sequence, &tokenizer, &prompt, &request).1.reused, 8);
}

#[test]
fn a_stop_text_ends_the_reply_and_is_left_out() {
    let (model, prompt) = (model("qwen3"), tokens(9, 1));
    let mut engine = engine(&model, &Options::default());
    let (tokenizer, mut sequence) = (model.tokenizer().unwrap(), engine.sequence());
    let mut answer = |stop| answer(&mut engine, &mut sequence, &tokenizer, &prompt, &request(stop));
    let (whole, _, finish) = answer(&[]);
    assert_eq!(finish, Finish::MaxTokens);
    let stop: String = whole.chars().skip(4).take(2).collect();
    let stops = [stop.as_str()];
    let (cut, _, finish) = answer(&stops);
    assert_eq!((cut.as_str(), finish), (whole.split_once(&stop).unwrap().0, Finish::Stop));
}

#[test]
fn a_refused_step_changes_nothing() {
    let model = model("llama");
    let options = Options { context: Some(4), ..Options::default() };
    let [mut engine, mut other] = [(); 2].map(|()| engine(&model, &options));
    let mut sequence = engine.sequence();
    engine.step(&mut sequence, &[5, 6, 7], 0).unwrap();
    assert!(engine.step(&mut sequence, &[8, 9], 0).is_err());
    assert!(engine.step(&mut sequence, &[9999], 0).is_err());
    assert!(other.step(&mut sequence, &[8], 0).is_err() && other.fork(&sequence).is_err());
    engine.step(&mut sequence, &[8], 0).unwrap();
    assert_eq!(sequence.tokens(), [5, 6, 7, 8]);
}

#[test]
fn a_sequence_stays_with_the_engine_that_made_it() {
    let model = model("llama");
    let [mut engine, mut other] = [(); 2].map(|()| engine(&model, &Options::default()));
    let mut sequence = engine.sequence();
    assert!(other.step(&mut sequence, &[8], 0).is_err());
    drop(sequence);
    engine.step(&mut engine.sequence(), &[8], 0).unwrap();
}
