use std::sync::Arc;

use plait_engine::{Engine, Error, Event, Finish, Model, Options, Request, Sampling};

use crate::{engine, model, on_cpu, tokens};

fn request(model: &Model, prompt: &[u32]) -> Request {
    Request {
        sampling: Sampling { temperature: 1.0, presence_penalty: 0.5, ..Sampling::GREEDY },
        max_tokens: Some(12),
        tokenizer: Some(Arc::new(model.tokenizer().unwrap())),
        ..Request::new(prompt)
    }
}

fn answer(engine: &mut Engine, request: Request) -> (String, Finish) {
    let mut reply = engine.reply(request).unwrap();
    (reply.rest().unwrap(), reply.finish().unwrap())
}

#[test]
fn a_stop_text_ends_the_reply_and_is_left_out() {
    let model = model("qwen3");
    let (mut engine, request) = (engine(&model, &on_cpu()), request(&model, &tokens(9, 1)));
    let (whole, finish) = answer(&mut engine, request.clone());
    assert_eq!(finish, Finish::MaxTokens);
    // By now the first reply is there to draft from, so the stop may come within a draft.
    let stop: String = whole.chars().skip(4).take(2).collect();
    let (cut, finish) = answer(&mut engine, Request { stop: vec![stop.clone()], ..request });
    assert_eq!((cut.as_str(), finish), (whole.split_once(&stop).unwrap().0, Finish::Stop));
}

#[test]
fn requests_that_cannot_be_answered_are_refused_at_once() {
    let mut engine = engine(&model("llama"), &Options { context: Some(8), ..on_cpu() });
    let fine = Request::new(tokens(4, 0));
    for (request, words) in [
        (Request::new(vec![]), "empty"),
        (Request::new(tokens(9, 0)), "9 tokens"),
        (Request::new(vec![5, 9999]), "9999"),
        (Request { forced: vec![9999], ..fine.clone() }, "9999"),
        (Request { stop: vec!["x".into()], ..fine.clone() }, "tokenizer"),
    ] {
        let message = engine.submit(request).unwrap_err().to_string();
        assert!(message.contains(words), "{message}");
    }
    assert!(!engine.step(|_, event| panic!("{event:?}")));
    // A stream would swallow another request's events.
    engine.submit(fine.clone()).unwrap();
    assert!(matches!(engine.reply(fine), Err(Error::Busy(1))));
}

#[test]
fn a_request_for_no_tokens_only_reads_its_prompt() {
    let (mut engine, prompt) = (engine(&model("rwkv7"), &on_cpu()), tokens(30, 0));
    engine.submit(Request { max_tokens: Some(0), ..Request::new(&prompt[..]) }).unwrap();
    while engine.step(|_, event| assert!(!matches!(event, Event::Token { .. }))) {}
    assert_eq!(engine.restore(&tokens(40, 0)).unwrap().tokens(), prompt);
}

#[test]
fn a_refused_read_changes_nothing() {
    let options = Options { context: Some(4), step_rows: Some(1), ..on_cpu() };
    let mut engine = engine(&model("llama"), &options);
    let mut sequence = engine.sequence();
    engine.read(&mut sequence, &[5, 6], 0).unwrap();
    assert!(engine.read(&mut sequence, &[7, 8, 9], 0).is_err());
    assert!(engine.read(&mut sequence, &[7, 9999], 0).is_err());
    assert!(engine.read(&mut sequence, &[7, 8], 2).is_err());
    assert!(engine.rewind(&mut sequence, 3).is_err());
    assert!(engine.submit_from(&sequence, Request::new(vec![5, 7, 7])).is_err());
    assert!(matches!(engine.save(&sequence), Err(Error::Unchecked)));
    engine.read(&mut sequence, &[7, 8], 1).unwrap();
    assert_eq!(sequence.tokens(), [5, 6, 7, 8]);
}

#[test]
fn a_sequence_stays_with_the_engine_that_made_it() {
    let model = model("llama");
    let [mut engine, mut other] = [(); 2].map(|()| engine(&model, &on_cpu()));
    let mut sequence = engine.sequence();
    engine.read(&mut sequence, &[8], 1).unwrap();
    assert!(other.read(&mut sequence, &[8], 0).is_err() && other.fork(&sequence).is_err());
    assert!(other.save(&sequence).is_err() && other.rewind(&mut sequence, 0).is_err());
    drop(sequence);
    assert_eq!(engine.memory_use().state, 0);
}
