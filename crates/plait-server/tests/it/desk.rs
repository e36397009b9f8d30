//! A running server, and what a test sees of its insides.

use std::{
    io::Write,
    net::{Ipv4Addr, SocketAddr, TcpStream},
    path::PathBuf,
    sync::{Arc, Mutex},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use plait_engine::{DiskOptions, Engine, Model, Sampling, Setup, Speculation, Tokenizer};
use plait_server::{Log, Options, Served, Server};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::Value;
use tempfile::TempDir;
use tokio::sync::oneshot;

use crate::families::Family;

/// After this long, a test has hung.
pub const DEADLINE: Duration = Duration::from_secs(120);

#[derive(Clone)]
pub struct Settings {
    pub server: Options,
    pub engine: plait_engine::Options,
    pub speculation: Speculation,
    pub cache_folder: Option<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            server: Options { address: (Ipv4Addr::LOCALHOST, 0).into(), ..Options::default() },
            engine: plait_engine::Options {
                threads: Some(1),
                context: Some(16_000),
                ..Default::default()
            },
            speculation: Speculation::Auto,
            cache_folder: None,
        }
    }
}

#[derive(Default)]
struct Insides {
    log: Vec<String>,
    forced: Vec<u32>,
    prompt: Vec<u32>,
}

pub struct Desk {
    pub address: SocketAddr,
    pub tokenizer: Tokenizer,
    insides: Arc<Mutex<Insides>>,
    stop: Mutex<Option<oneshot::Sender<()>>>,
    thread: Option<JoinHandle<()>>,
    _model: Option<TempDir>,
}

pub struct Response {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: String,
}

impl Desk {
    pub fn new(family: Family) -> Self {
        Self::with(family, Settings::default())
    }

    pub fn with(family: Family, settings: Settings) -> Self {
        println!("{family:?}");
        let folder = tempfile::tempdir().unwrap();
        family.write_model(folder.path());
        let mut desk = Self::open(folder.path().to_owned(), settings);
        desk._model = Some(folder);
        desk
    }

    pub fn open(model: PathBuf, mut settings: Settings) -> Self {
        let model = Model::open(model).unwrap();
        let setup = Setup::new(&model, &settings.engine).unwrap();
        let mut served = Served::new(&model, &setup, Sampling::GREEDY).unwrap();
        let mut engine = Engine::new(setup).unwrap();
        engine.speculate(settings.speculation, None).unwrap();
        let insides = Arc::new(Mutex::new(Insides::default()));
        if let Some(folder) = settings.cache_folder {
            let options = DiskOptions { folder, ..DiskOptions::default() };
            engine.use_disk(&options, &model).unwrap();
            insides.lock().unwrap().log.extend(served.use_disk(&options).unwrap());
        }
        let (for_log, for_script) = (insides.clone(), insides.clone());
        settings.server.log = Log::new(move |line| for_log.lock().unwrap().log.push(line.into()));
        settings.server.script = Some(Arc::new(move |prompt| {
            let mut insides = for_script.lock().unwrap();
            insides.prompt = prompt.to_vec();
            insides.forced.clone()
        }));
        let (server, (stop, stopped)) =
            (Server::bind(settings.server).unwrap(), oneshot::channel());
        Self {
            address: server.address(),
            tokenizer: model.tokenizer().unwrap(),
            insides,
            stop: Mutex::new(Some(stop)),
            thread: Some(thread::spawn(move || drop(server.run(served, engine, stopped).unwrap()))),
            _model: None,
        }
    }

    /// Makes every reply from now on start with this.
    pub fn dictate(&self, reply: &str) {
        self.dictate_tokens(self.tokenizer.encode_raw(reply).unwrap());
    }

    pub fn dictate_tokens(&self, tokens: Vec<u32>) {
        self.insides.lock().unwrap().forced = tokens;
    }

    pub fn last_prompt(&self) -> Vec<u32> {
        self.insides.lock().unwrap().prompt.clone()
    }

    pub fn last_prompt_text(&self) -> String {
        let bytes = |&token: &u32| self.tokenizer.token_bytes(token).to_vec();
        String::from_utf8_lossy(&self.last_prompt().iter().flat_map(bytes).collect::<Vec<_>>())
            .into()
    }

    pub fn log(&self) -> Vec<String> {
        self.insides.lock().unwrap().log.clone()
    }

    pub fn metric(&self, name: &str) -> usize {
        let metrics = self.send("GET", "/metrics", &[], b"").body;
        let value = metrics.lines().find_map(|line| line.strip_prefix(&format!("plait_{name} ")));
        value.map_or(0, |value| value.parse().unwrap())
    }

    pub fn send(
        &self,
        method: &str,
        route: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Response {
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(DEADLINE)).build().new_agent();
        let request = ureq::http::Request::builder().method(method);
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let request = request.uri(format!("http://{}{route}", self.address));
        let response = match method {
            "POST" => agent.run(request.body(body).unwrap()),
            _ => agent.run(request.body(()).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        Response {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_to_string().unwrap(),
        }
    }

    pub fn post(&self, route: &str, body: &Value) -> Response {
        self.send("POST", route, &[], body.to_string().as_bytes())
    }

    /// Sends a request, and leaves the reading to the caller.
    pub fn begin(&self, route: &str, body: &Value) -> TcpStream {
        let (mut socket, body) = (self.connect(), body.to_string());
        let head =
            format!("POST {route} HTTP/1.0\r\nhost: localhost\r\ncontent-length: {}", body.len());
        socket.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
        socket
    }

    pub fn connect(&self) -> TcpStream {
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        socket
    }

    /// Tells the server to stop. Dropping the desk also waits for that.
    pub fn stop(&self) {
        self.stop.lock().unwrap().take();
    }
}

impl Drop for Desk {
    fn drop(&mut self) {
        self.stop();
        if !thread::panicking() {
            self.thread.take().unwrap().join().unwrap();
        }
    }
}

impl Response {
    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        serde_json::from_str(&self.body).unwrap()
    }

    /// It has this status, and a message with these words.
    #[track_caller]
    pub fn refuses(&self, status: u16, words: &[&str]) -> Value {
        assert_eq!(self.status, status, "{}", self.body);
        let body: Value = serde_json::from_str(&self.body).unwrap();
        let message = body["error"].as_str().or(body["error"]["message"].as_str()).unwrap();
        assert!(words.iter().all(|word| message.contains(word)), "no {words:?} in {message}");
        body
    }
}

#[track_caller]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let started = Instant::now();
    while !condition() {
        assert!(started.elapsed() < DEADLINE, "it never happened");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Text that does not repeat itself, with a token for each character.
pub fn noise(length: usize, seed: u64) -> String {
    let mut random = StdRng::seed_from_u64(seed);
    (0..length).map(|_| random.random_range('A'..='Z')).collect()
}
