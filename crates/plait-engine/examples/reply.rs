//! Prints a model's answer to one question.

use plait_engine::{ChatOptions, Engine, Message, Model, Options, Request, Sampling, Setup, hub};

fn main() -> plait_engine::Result<()> {
    let model = Model::open(hub::resolve("HuggingFaceTB/SmolLM2-360M-Instruct", &mut |_| {})?)?;
    let mut engine = Engine::new(Setup::new(&model, &Options::default())?)?;
    let tokenizer = model.tokenizer()?;
    let template = model.chat_template(&tokenizer)?;

    let messages = [Message::user("Why is the sky blue?")];
    let prompt = template.encode(&tokenizer, &messages, &ChatOptions::default())?;
    let request = Request {
        sampling: Sampling::recommended(&model)?,
        max_tokens: Some(200),
        stop: template.stop_strings().to_vec(),
    };
    let mut sequence = engine.sequence();
    let mut reply = engine.reply(&mut sequence, &tokenizer, &prompt, &request)?;
    while let Some(text) = reply.next_text()? {
        print!("{text}");
    }
    println!();
    Ok(())
}
