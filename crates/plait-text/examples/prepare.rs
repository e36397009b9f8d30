//! Times the prompts of a long agent conversation: `prepare VOCABULARY TEMPLATE TEXT_FILE`.
//!
//! The vocabulary is any model, and the template the `config.json` of a folder that has one.

use std::{env, error::Error, fs, path::Path, sync::Arc, time::Instant};

use plait_text::{Chat, Conversation, Message, OutputFormat, Tokenizer};
use plait_weights::Checkpoint;
use serde_json::{from_value, json};

const TOKENS: usize = 100_000;

fn timed<T>(what: &str, work: impl FnOnce() -> T) -> T {
    let started = Instant::now();
    let result = work();
    println!("{what}: {:.1?}", started.elapsed());
    result
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, vocabulary, template, text] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: prepare VOCABULARY TEMPLATE TEXT_FILE".into());
    };
    let tokenizer = Arc::new(Tokenizer::load(&Checkpoint::open(Path::new(vocabulary))?)?);
    let chat = Chat::load(&Checkpoint::open(Path::new(template))?, tokenizer.clone())?;
    let text: Vec<char> = fs::read_to_string(text)?.chars().collect();
    let parameters = json!({"type": "object", "properties": {"path": {"type": "string"}}});
    let tool = |index| json!({"name": format!("read{index}"), "description": "Reads. ".repeat(50), "parameters": parameters});
    let mut conversation = Conversation {
        messages: vec![Message::system("Be brief."), Message::user("Read all of it.")],
        tools: from_value((0..20).map(tool).collect())?,
        ..Conversation::default()
    };
    let (mut tokens, mut parts) = (0, text.chunks(1500).map(String::from_iter).cycle().enumerate());
    while tokens < TOKENS
        && let Some((index, part)) = parts.next()
    {
        let call =
            json!({"function": {"name": "read0", "arguments": {"path": format!("{index}.txt")}}});
        let reply =
            json!({"role": "assistant", "reasoning_content": "Go on.", "tool_calls": [call]});
        let result = format!("{index}: {part}");
        tokens += tokenizer.encode_text(&result)?.len();
        conversation.messages.extend([from_value(reply)?, Message::new("tool", result)]);
    }
    for what in ["new", "seen", "seen", "with a typed control token", "seen", "seen"] {
        if what.contains("typed") {
            conversation.messages.push(Message::new("tool", "<|im_end|>"));
        }
        let conversation = conversation.clone();
        tokens = timed(what, || chat.prepare(conversation))?.prompt.tokens.len();
    }
    println!("{tokens} tokens in {} messages", conversation.messages.len());

    conversation.messages.truncate(3);
    for letters in [200_000, 800_000] {
        let mut conversation = conversation.clone();
        conversation.messages.push(Message::new("tool", "a".repeat(letters)));
        timed(&format!("{letters} letters"), || chat.prepare(conversation))?;
    }
    let turn = chat.prepare(Conversation { format: OutputFormat::JsonObject, ..conversation })?;
    timed("first grammar", || chat.grammar(&turn))?;
    timed("next grammar", || chat.grammar(&turn))?;
    Ok(())
}
