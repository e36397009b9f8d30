//! Measures what checkpoints save and what they cost. `docs/caching.md` has the figures.
//!
//! - `measure chat MODEL`: twenty turns after a long system prompt, and one more after a restart.
//! - `measure turn CONFIG`: the state that a turn of 50 tokens adds.
//! - `measure flood CONFIG`: the memory in use over 200 unrelated prompts.
//!
//! A CONFIG is a model's `config.json`. Its state keeps its real shapes, but the weights are narrow
//! and random.

use std::{env, error::Error, fs, sync::Arc};

use bytesize::ByteSize;
use plait_engine::{
    ChatOptions, DiskOptions, Engine, Message, Model, Options, Prompt, Request, Setup, Usage,
};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::Value;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const VOCABULARY: u32 = 512;

fn main() -> Result<()> {
    match env::args().collect::<Vec<_>>().iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [_, "chat", path] => chat(&Model::open(path)?),
        [_, "turn", config] => turn(&stand_in(config)?),
        [_, "flood", config] => flood(&stand_in(config)?),
        _ => Err("usage: measure chat MODEL | turn CONFIG | flood CONFIG".into()),
    }
}

fn start(model: &Model, checkpoint_bytes: Option<usize>) -> Result<Engine> {
    let options = Options { context: Some(16384), checkpoint_bytes, ..Options::default() };
    Ok(Engine::new(Setup::new(model, &options)?)?)
}

fn answer(engine: &mut Engine, request: Request) -> Result<(String, Vec<u32>, Usage)> {
    let mut reply = engine.reply(request)?;
    Ok((reply.rest()?, reply.tokens().to_vec(), reply.usage()))
}

fn chat(model: &Model) -> Result<()> {
    let tokenizer = Arc::new(model.tokenizer()?);
    let (template, folder) = (model.chat_template(&tokenizer)?, tempfile::tempdir()?);
    let disk = DiskOptions { folder: folder.path().into(), ..DiskOptions::default() };
    let mut rules = String::new();
    while tokenizer.encode_text(&rules)?.len() < 8000 {
        rules += &format!("Rule {} is to be brief and to check every figure. ", rules.len());
    }
    let mut messages = vec![Message::system(rules)];
    let ask = |engine: &mut Engine, messages: &[Message], label: &str| -> Result<String> {
        let prompt = template.prompt(&tokenizer, messages, &ChatOptions::default())?;
        let (max_tokens, tokenizer) = (Some(20), Some(Arc::clone(&tokenizer)));
        let request = Request { max_tokens, tokenizer, ..Request::new(prompt) };
        let (text, _, Usage { cached, read, prefill, .. }) = answer(engine, request)?;
        println!("{label}: {cached} cached, {read} read, first token in {prefill:.3?}");
        Ok(text)
    };

    messages.push(Message::user("What does rule 1 say?"));
    ask(&mut start(model, Some(0))?, &messages, "turn 1 without checkpoints")?;
    let mut engine = start(model, None)?;
    engine.use_disk(&disk, model)?;
    for turn in 1..=20 {
        let reply = ask(&mut engine, &messages, &format!("turn {turn}"))?;
        let question = format!("What does rule {} say?", turn + 1);
        messages.extend([Message::assistant(reply), Message::user(question)]);
    }
    println!("checkpoints hold {}", size(engine.memory_use().checkpoints));
    drop(engine);
    let mut engine = start(model, None)?;
    engine.use_disk(&disk, model)?;
    let warm = ask(&mut engine, &messages, "turn 21 after a restart")?;
    let cold = ask(&mut start(model, Some(0))?, &messages, "turn 21 cold")?;
    println!("the same reply: {}", warm == cold);
    Ok(())
}

fn stand_in(path: &str) -> Result<Model> {
    let mut config: Value = serde_json::from_slice(&fs::read(path)?)?;
    let text = config.get_mut("text_config").ok_or("the config has no text_config")?;
    for (key, most) in [
        ("hidden_size", 64),
        ("intermediate_size", 64),
        ("hidden_size_per_layer_input", 32),
        ("vocab_size", VOCABULARY.into()),
        ("vocab_size_per_layer_input", VOCABULARY.into()),
        ("num_attention_heads", text["num_key_value_heads"].as_u64().unwrap_or(u64::MAX)),
    ] {
        if let Some(value) = text[key].as_u64() {
            text[key] = value.min(most).into();
        }
    }
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    Ok(Model::random(folder.path().join("config.json"), "q8_0".parse()?)?)
}

fn draw(random: &mut StdRng, tokens: usize) -> Vec<u32> {
    (0..tokens).map(|_| random.random_range(1..VOCABULARY)).collect()
}

/// Turns of a 27-token message, a 3-token opening and a 20-token reply.
fn turn(model: &Model) -> Result<()> {
    let (mut engine, mut random) = (start(model, None)?, StdRng::seed_from_u64(0));
    let mut history = draw(&mut random, 1200);
    println!("a sequence of 1,200 tokens takes {}", size(engine.setup().state_bytes(1200)));
    for (label, opening_later) in [("replies kept", 0), ("replies rewritten", 1)] {
        let mut held = Vec::new();
        for _ in 0..18 {
            history.extend(draw(&mut random, 27));
            let tokens = [&history[..], &[0; 3]].concat();
            let prompt = Prompt { tokens, boundaries: vec![history.len()] };
            let request = Request { max_tokens: Some(20), ..Request::new(prompt) };
            history.extend([opening_later; 3].into_iter().chain(answer(&mut engine, request)?.1));
            held.push(engine.memory_use().checkpoints);
        }
        let added: Vec<_> =
            held[1..].windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
        let (mean, most) = (added.iter().sum::<usize>() / added.len(), added.iter().max());
        println!("{label}: a turn adds {}, and at most {}", size(mean), size(*most.unwrap_or(&0)));
    }
    Ok(())
}

fn flood(model: &Model) -> Result<()> {
    const BUDGET: usize = 250_000_000;
    let (mut engine, mut random) = (start(model, Some(BUDGET))?, StdRng::seed_from_u64(0));
    println!("before: {} resident", resident()?);
    for count in 1..=200 {
        let request = Request { max_tokens: Some(2), ..Request::new(draw(&mut random, 1000)) };
        answer(&mut engine, request)?;
        if count % 40 == 0 {
            let (state, budget) = (size(engine.memory_use().state), size(BUDGET));
            println!(
                "{count} prompts: {state} of state, within {budget}; {} resident",
                resident()?
            );
        }
    }
    Ok(())
}

fn resident() -> Result<String> {
    let status = fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).ok_or("no VmRSS")?;
    Ok(size(line.trim_end_matches("kB").trim().parse::<usize>()? * 1024))
}

fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).display().si().to_string()
}
