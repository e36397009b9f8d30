//! `plait serve`

use std::{io, net::ToSocketAddrs, process};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::Args;
use plait_engine::Engine;
use plait_server::{Limits, Log, Options, Served, Server};

use crate::{
    cache::{self, DiskFlags},
    generation::{Fitted, GenerationArguments},
    load::{self, ModelArguments},
    terminal::{note, size},
};

#[derive(Args)]
#[command(allow_negative_numbers = true)]
pub struct Arguments {
    /// The address to listen on. Any but loopback needs --api-key or --no-api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes any free one
    #[arg(long, default_value_t = Options::default().address.port())]
    port: u16,
    /// What clients must send, as a bearer token or as x-api-key
    #[arg(long, value_name = "KEY", env = "PLAIT_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Let anyone who can reach the address use the model
    #[arg(long, conflicts_with = "api_key")]
    no_api_key: bool,
    /// Another name that clients know this machine by, such as host.docker.internal
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    allow_host: Vec<String>,
    /// Another site whose pages may call the server, such as http://localhost:3000
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// The largest request
    #[arg(long, value_name = "SIZE", value_parser = cache::size)]
    #[arg(default_value_t = ByteSize(Limits::default().body_bytes as u64))]
    max_body: ByteSize,
    /// The most replies that are running or waiting
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    #[arg(default_value_t = Limits::default().queue as u16)]
    max_queue: u16,
    #[command(flatten)]
    pub served: ServedArguments,
}

/// The flags that say what is served.
#[derive(Args)]
pub struct ServedArguments {
    #[command(flatten)]
    generation: GenerationArguments,
    #[command(flatten)]
    disk: DiskFlags,
    #[command(flatten)]
    model: ModelArguments,
}

impl ServedArguments {
    /// Loads the model, and tells the user how it is set up.
    pub fn load(&self) -> Result<(Served, Engine)> {
        let Fitted { model, setup, draft, sampling } = self.generation.fit(&self.model, true)?;
        let (mut engine, mut served) =
            load::pack_while(setup, |setup| Ok(Served::new(&model, setup, sampling)?))?;
        engine.speculate(self.generation.speculate, draft)?;

        // The folder of a downloaded model is named by a hash.
        if !std::path::Path::new(&self.model.model).exists() {
            served.name.clone_from(&self.model.model);
        }
        let (context, checkpoints) = (engine.setup().context(), engine.setup().checkpoint_budget());
        note(format_args!(
            "{}: a context of {context} tokens, and {} for checkpoints",
            served.name,
            size(checkpoints)
        ));
        match served.dialect() {
            Ok(dialect) => note(format_args!("tool calls: {dialect}")),
            Err(cause) => note(format_args!("note: only plain text can be continued: {cause}")),
        }
        if let Some(options) = self.disk.options() {
            engine.use_disk(&options, &model)?;
            self.disk.start_up_line().into_iter().for_each(note);
            served
                .use_disk(&options)?
                .iter()
                .for_each(|notice| note(format_args!("note: {notice}")));
        }
        Ok((served, engine))
    }
}

pub fn main(arguments: &Arguments) -> Result<()> {
    let host = arguments.host.trim_matches(['[', ']']);
    let unknown = || format!("cannot find the address of {host:?}");
    let addresses = (host, arguments.port).to_socket_addrs().with_context(unknown)?;
    let limits = Limits {
        body_bytes: arguments.max_body.0 as usize,
        queue: arguments.max_queue.into(),
        ..Limits::default()
    };
    let server = Server::bind(Options {
        // More clients reach `localhost` by IPv4.
        address: addresses.min_by_key(|address| address.is_ipv6()).with_context(unknown)?,
        api_key: arguments.api_key.clone(),
        waive_api_key: arguments.no_api_key,
        allowed_hosts: arguments.allow_host.clone(),
        allowed_origins: arguments.allow_origin.clone(),
        limits,
        log: Log::new(|line| note(line)),
        ..Options::default()
    })?;
    let (served, engine) = arguments.served.load()?;
    let address = server.address();
    let until_told = async {
        let mut signals = Signals::catch()?;
        note(format_args!("listening on http://{address}"));
        signals.next().await;
        note("stopping: finishing replies and saving the cache; another signal quits at once");
        tokio::spawn(async move {
            signals.next().await;
            process::exit(1)
        });
        io::Result::Ok(())
    };
    Ok(server.run(served, engine, until_told)??)
}

/// The ways of telling this process to stop. Once caught, they no longer end it.
pub struct Signals {
    #[cfg(unix)]
    terminate: tokio::signal::unix::Signal,
    #[cfg(unix)]
    interrupt: tokio::signal::unix::Signal,
    #[cfg(windows)]
    terminate: tokio::signal::windows::CtrlClose,
    #[cfg(windows)]
    interrupt: tokio::signal::windows::CtrlC,
}

#[derive(PartialEq)]
pub enum Signal {
    Terminate,
    Interrupt,
}

impl Signals {
    #[cfg(unix)]
    pub fn catch() -> io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    #[cfg(windows)]
    pub fn catch() -> io::Result<Self> {
        use tokio::signal::windows::{ctrl_c, ctrl_close};
        Ok(Self { terminate: ctrl_close()?, interrupt: ctrl_c()? })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.terminate.recv() => Signal::Terminate,
            _ = self.interrupt.recv() => Signal::Interrupt,
        }
    }
}
