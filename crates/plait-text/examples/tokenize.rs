//! Prints what a model's tokenizer costs: `cargo run --release --example tokenize MODEL TEXT_FILE`.

use std::error::Error;
use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use plait_text::Tokenizer;
use plait_weights::Checkpoint;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, model, text_file] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: tokenize MODEL TEXT_FILE".into());
    };
    let checkpoint = Checkpoint::open(Path::new(model))?;
    let start = Instant::now();
    let tokenizer = Tokenizer::load(&checkpoint)?;
    println!("loaded {} tokens in {:.0?}", tokenizer.vocabulary_size(), start.elapsed());
    // Only Linux has this file.
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    for line in
        status.lines().filter(|line| line.starts_with("VmHWM") || line.starts_with("RssAnon"))
    {
        println!("{line}");
    }

    let text = fs::read_to_string(text_file)?;
    let start = Instant::now();
    let tokens = tokenizer.encode_text(&text)?;
    println!("encoded {} bytes as {} tokens in {:.0?}", text.len(), tokens.len(), start.elapsed());
    Ok(())
}
