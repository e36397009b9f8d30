//! Prints a model's answer to one question.

use std::sync::Arc;

use plait_engine::{ChatOptions, Engine, Message, Model, Options, Request, Sampling, Setup, hub};

fn main() -> plait_engine::Result<()> {
    let model = Model::open(hub::resolve("HuggingFaceTB/SmolLM2-360M-Instruct", &mut |_| {})?)?;
    let mut engine = Engine::new(Setup::new(&model, &Options::default())?)?;
    let tokenizer = Arc::new(model.tokenizer()?);
    let template = model.chat_template(&tokenizer)?;

    let messages = [Message::user("Why is the sky blue?")];
    let prompt = template.prompt(&tokenizer, &messages, &ChatOptions::default())?;
    let mut reply = engine.reply(Request {
        sampling: Sampling::recommended(&model)?,
        max_tokens: Some(200),
        tokenizer: Some(tokenizer),
        stop: template.stop_strings().to_vec(),
        ..Request::new(prompt)
    })?;
    while let Some(text) = reply.next_text()? {
        print!("{text}");
    }
    println!();
    Ok(())
}
