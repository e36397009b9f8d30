//! How a server listens, and what it accepts.

use std::{
    fmt::Display,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, SystemTime},
};

/// The settings of a [`Server`](crate::Server). The defaults are safe.
#[derive(Clone)]
pub struct Options {
    /// Where to listen. By default, port 8080 of 127.0.0.1.
    pub address: SocketAddr,
    /// What clients must send, as a bearer token or as `x-api-key`.
    pub api_key: Option<String>,
    /// Allows an address other than loopback without a key.
    pub waive_api_key: bool,
    /// Further names that the `Host` header may have, without a port.
    pub allowed_hosts: Vec<String>,
    /// Other sites whose pages may call the server, such as `https://example.com`.
    pub allowed_origins: Vec<String>,
    /// What one request, and all of them together, may take.
    pub limits: Limits,
    /// Takes a line for each request. By default, nothing does.
    pub log: Log,
    /// Dictates replies, to test clients with.
    pub script: Option<Script>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            address: (Ipv4Addr::LOCALHOST, 8080).into(),
            api_key: None,
            waive_api_key: false,
            allowed_hosts: Vec::new(),
            allowed_origins: Vec::new(),
            limits: Limits::default(),
            log: Log::new(|_| {}),
            script: None,
        }
    }
}

/// Gives the tokens that the reply to a prompt starts with. They are computed as any others are.
pub type Script = Arc<dyn Fn(&[u32]) -> Vec<u32> + Send + Sync>;

/// Sizes and times beyond which the server does not go.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest request body.
    pub body_bytes: usize,
    /// The most replies that are running or waiting.
    pub queue: usize,
    /// How long a client may take to send its headers or its body, or may leave a reply unread.
    pub patience: Duration,
    /// The longest silence in a stream.
    pub heartbeat: Duration,
    /// How long replies may go on once the server is told to stop.
    pub drain: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            body_bytes: 16 << 20,
            queue: 256,
            patience: Duration::from_secs(120),
            heartbeat: Duration::from_secs(5),
            drain: Duration::from_secs(20),
        }
    }
}

/// Where the log goes. No line holds any text of a prompt or a reply.
#[derive(Clone)]
pub struct Log(Arc<dyn Fn(&str) + Send + Sync>);

impl Log {
    /// A log that hands each line to `write`, without a line end.
    pub fn new(write: impl Fn(&str) + Send + Sync + 'static) -> Self {
        Self(Arc::new(write))
    }

    pub(crate) fn line(&self, message: impl Display) {
        self.0(&format!("{} {message}", humantime::format_rfc3339_seconds(SystemTime::now())));
    }
}
