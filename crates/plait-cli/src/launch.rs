//! `plait launch`

use std::{
    ffi::OsString,
    fs::File,
    io::Write,
    net::Ipv4Addr,
    path::PathBuf,
    process::{ExitCode, ExitStatus},
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use plait_server::{Agent, Endpoint, Launch, Log, Options, Server};

use crate::{
    serve::{ServedArguments, Signal, Signals},
    terminal::note,
};

/// Agents spend up to some 20,000 tokens on their instructions and tools.
const LEAST_USEFUL_CONTEXT: usize = 32 << 10;

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// claude, codex or opencode
    agent: Agent,
    /// Add the server's log to this file, since the agent has the terminal
    #[arg(long, value_name = "FILE")]
    log: Option<PathBuf>,
    #[command(flatten)]
    served: ServedArguments,
    /// Passed on to the agent
    #[arg(last = true, value_name = "ARGUMENTS", help_heading = None)]
    agent_arguments: Vec<OsString>,
}

/// Gives the agent's exit status.
pub fn main(arguments: &Arguments) -> Result<ExitCode> {
    let (name, package) = (arguments.agent.program(), arguments.agent.package());
    let program = which::which(name).map_err(|_| {
        anyhow!("{name} is not on your PATH; `npm install --global {package}` installs it")
    })?;
    let api_key = Endpoint::new_key();
    let mut options = Options {
        address: (Ipv4Addr::LOCALHOST, 0).into(),
        api_key: Some(api_key.clone()),
        ..Options::default()
    };
    if let Some(path) = &arguments.log {
        let file = File::options().create(true).append(true).open(path);
        let file = file.with_context(|| format!("cannot write to {}", path.display()))?;
        options.log = Log::new(move |line| drop(writeln!(&file, "{line}")));
    }
    let server = Server::bind(options)?;
    let (served, engine) = arguments.served.load()?;
    served.dialect().map_err(|_| anyhow!("an agent needs a model with a chat template"))?;
    let context = engine.setup().context();
    if context < LEAST_USEFUL_CONTEXT {
        note(format_args!("note: {name}'s own instructions may not fit in {context} tokens"));
    }
    let endpoint = Endpoint { address: server.address(), api_key, context };
    let cannot_run = || format!("cannot run {}", program.display());
    let launch = arguments.agent.launch(&program, &arguments.agent_arguments, &endpoint);
    let status = server.run(served, engine, attend(launch.with_context(cannot_run)?))?;
    let status = status.with_context(cannot_run)?;
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

/// Runs the agent to its end.
async fn attend(launch: Launch) -> std::io::Result<ExitStatus> {
    let mut signals = Signals::catch()?;
    let mut agent = tokio::process::Command::from(launch.command).kill_on_drop(true).spawn()?;
    loop {
        tokio::select! {
            status = agent.wait() => return status,
            // The terminal sends Ctrl-C to the agent too, which decides what it means.
            signal = signals.next() => if signal == Signal::Terminate {
                terminate(&mut agent)?;
            },
        }
    }
}

/// Lets the agent put the terminal back as it was.
#[cfg(unix)]
fn terminate(agent: &mut tokio::process::Child) -> std::io::Result<()> {
    use rustix::process::{Pid, Signal, kill_process};
    let process = agent.id().and_then(|id| Pid::from_raw(id as i32));
    Ok(process.map_or(Ok(()), |process| kill_process(process, Signal::TERM))?)
}

#[cfg(not(unix))]
fn terminate(agent: &mut tokio::process::Child) -> std::io::Result<()> {
    agent.start_kill()
}
