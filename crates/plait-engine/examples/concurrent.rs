//! Continues several texts at once, and cancels one of them.

use std::{collections::BTreeMap, env, error::Error, sync::Arc};

use plait_engine::{Engine, Event, Model, Options, Request, Setup};

fn main() -> Result<(), Box<dyn Error>> {
    let model = Model::open(env::args().nth(1).ok_or("usage: concurrent MODEL")?)?;
    let mut engine = Engine::new(Setup::new(&model, &Options::default())?)?;
    let tokenizer = Arc::new(model.tokenizer()?);

    let mut texts = BTreeMap::new();
    for start in ["The capital of France is", "One, two, three,", "Once upon a time"] {
        let id = engine.submit(Request {
            max_tokens: Some(24),
            tokenizer: Some(Arc::clone(&tokenizer)),
            ..Request::new(tokenizer.encode_text(start)?)
        })?;
        texts.insert(id, start.to_owned());
    }
    // Requests may come and go between any two steps.
    while engine.step(|id, event| match event {
        Event::Text(text) => texts.entry(id).or_default().push_str(text),
        Event::Finished(finish, usage) => println!("{finish:?} after {} tokens", usage.generated),
        Event::Failed(error) => eprintln!("{error}"),
        _ => {}
    }) {
        for (&id, _) in texts.iter().filter(|(_, text)| text.contains("Paris")) {
            engine.cancel(id);
        }
    }
    texts.values().for_each(|text| println!("{text:?}"));
    Ok(())
}
