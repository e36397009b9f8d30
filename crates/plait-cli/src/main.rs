//! The `plait` command.

mod bench;
mod cache;
mod capture;
mod chat;
mod devices;
mod eval;
mod generation;
mod info;
mod input;
mod launch;
mod load;
mod run;
mod serve;
mod session;
mod speaker;
mod terminal;

use std::{io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser};

/// With the system's allocator, a busy server's memory creeps up as its heap fragments.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs language models.
#[derive(Parser)]
#[command(name = "plait", version)]
enum Command {
    /// Answer a prompt, or chat
    Run(Box<run::Arguments>),
    /// Serve a model over the OpenAI, Anthropic and Ollama APIs
    Serve(Box<serve::Arguments>),
    /// Run a coding agent on a model
    Launch(Box<launch::Arguments>),
    /// Write the logits of every position to a safetensors file
    Capture(capture::Arguments),
    /// Time prefill and decode
    Bench(bench::Arguments),
    /// Measure perplexity, and divergence from another model
    Eval(eval::Arguments),
    /// Show a model's layers, formats and memory needs
    Info(load::ModelArguments),
    /// Show the downloaded models
    List(load::EngineArguments),
    /// Show the devices that can compute, and what is missing for others
    Devices,
    /// Show or clear the states and GPU kernels that are kept on disk
    Cache(cache::Command),
}

fn main() -> ExitCode {
    let matches = Command::command().get_matches();
    cache::place_kernels(&matches);
    let result = match Command::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()) {
        Command::Run(arguments) => run::main(&arguments),
        Command::Serve(arguments) => serve::main(&arguments),
        Command::Launch(arguments) => match launch::main(&arguments) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Capture(arguments) => capture::main(&arguments),
        Command::Bench(arguments) => bench::main(&arguments),
        Command::Eval(arguments) => eval::main(&arguments),
        Command::Info(arguments) => info::describe(&arguments),
        Command::List(_) => info::list(),
        Command::Devices => devices::main(),
        Command::Cache(command) => cache::main(&command),
    };
    match result {
        Err(error) if !reader_has_left(&error) => {
            terminal::note(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

/// As `head` does once it has its lines, which is no failure.
fn reader_has_left(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
