//! Serves a model whose replies are dictated, to test a client with:
//! `scripted MODEL SCRIPT [AGENT ARGUMENTS...]`.
//!
//! SCRIPT is a JSON list of `[cue, reply]`. A prompt gets the reply of the last cue that it holds.
//! Everything else is real: the template, the parser, the computing and the cache. It prints its
//! address and its log, and serves until the agent ends or, without one, until its input does.

use std::{env, error::Error, fs, io, net::Ipv4Addr, path::Path, sync::Arc};

use plait_engine::{Engine, Model, Sampling, Setup};
use plait_server::{Agent, Endpoint, Log, Options, Served, Server};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [model, script, agent @ ..] = &arguments[..] else {
        return Err("usage: scripted MODEL SCRIPT [AGENT ARGUMENTS...]".into());
    };
    let model = Model::open(model)?;
    let one_thread = plait_engine::Options { threads: Some(1), ..Default::default() };
    let setup = Setup::new(&model, &one_thread)?;

    let tokenizer = model.tokenizer()?;
    let script: Vec<(String, String)> = serde_json::from_slice(&fs::read(script)?)?;
    let script = move |prompt: &[u32]| {
        let bytes: Vec<u8> =
            prompt.iter().flat_map(|&token| tokenizer.token_bytes(token)).copied().collect();
        let text = String::from_utf8_lossy(&bytes);
        let Some(cue) = script.iter().rposition(|(cue, _)| text.contains(cue)) else {
            return Vec::new();
        };
        eprintln!("cue={cue} prompt={}", prompt.len());
        tokenizer.encode_raw(&script[cue].1).expect("the reply has tokens")
    };

    let api_key = env::var("PLAIT_API_KEY").unwrap_or_else(|_| Endpoint::new_key());
    let server = Server::bind(Options {
        address: (Ipv4Addr::LOCALHOST, 0).into(),
        api_key: Some(api_key.clone()),
        log: Log::new(|line| eprintln!("{line}")),
        script: Some(Arc::new(script)),
        ..Options::default()
    })?;
    let endpoint = Endpoint { address: server.address(), api_key, context: setup.context() };
    eprintln!("listening on http://{}", endpoint.address);

    let launch = agent.first().map(|name| {
        let arguments: Vec<_> = agent[1..].iter().map(Into::into).collect();
        Ok::<_, Box<dyn Error>>(name.parse::<Agent>()?.launch(
            Path::new(name),
            &arguments,
            &endpoint,
        )?)
    });
    let mut launch = launch.transpose()?;
    let client = move || match &mut launch {
        Some(launch) => launch.command.status().map(|status| status.success()),
        None => io::copy(&mut io::stdin(), &mut io::sink()).map(|_| true),
    };
    let served = Served::new(&model, &setup, Sampling::GREEDY)?;
    let engine = Engine::new(setup)?;
    let has_succeeded =
        server.run(served, engine, async { tokio::task::spawn_blocking(client).await })???;
    if has_succeeded { Ok(()) } else { Err("the agent failed".into()) }
}
