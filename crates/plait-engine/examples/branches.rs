//! Reads a text once, and then forks, rewinds, saves and restores it. Run it twice: the second
//! process finds the first one's state in the folder.

use std::{env, error::Error};

use plait_engine::{DiskOptions, Engine, Model, Options, Sampler, Sampling, Setup};

fn main() -> Result<(), Box<dyn Error>> {
    let [_, path, folder] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: branches MODEL FOLDER".into());
    };
    let model = Model::open(path)?;
    let mut engine = Engine::new(Setup::new(&model, &Options::default())?)?;
    engine.use_disk(&DiskOptions { folder: folder.into(), ..DiskOptions::default() }, &model)?;
    let tokenizer = model.tokenizer()?;
    let mut sampler = Sampler::new(Sampling::GREEDY, model.vocabulary(), &[])?;

    let text = tokenizer.encode_text("The capital of Spain is Madrid. The capital of")?;
    let mut trunk = engine.restore(&text)?;
    let unread = &text[trunk.tokens().len()..];
    println!("{} of {} tokens are left to read", unread.len(), text.len());
    if !unread.is_empty() {
        engine.read(&mut trunk, unread, 1)?;
        engine.save(&trunk)?;
    }

    let mut branch = engine.fork(&trunk)?;
    for question in [" France is", " Japan is"] {
        let logits = engine.read(&mut branch, &tokenizer.encode_text(question)?, 1)?;
        let answer = tokenizer.token_bytes(sampler.sample(logits, branch.tokens().len()));
        println!("{question}{}", String::from_utf8_lossy(answer));
        engine.rewind(&mut branch, text.len())?;
    }
    Ok(())
}
