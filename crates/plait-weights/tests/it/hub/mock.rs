//! A stand-in for the Hugging Face server on the loopback interface, holding one repository.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use plait_weights::hub::Hub;
use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::{Value, json};
use tempfile::TempDir;

const PAGE: usize = 4;

pub struct Request {
    pub target: String,
    pub from: usize,
    pub token: Option<String>,
}

#[derive(Default)]
pub struct State {
    pub commit: String,
    pub files: BTreeMap<String, Vec<u8>>,
    /// Sent in place of the true list of files.
    pub listing: Option<Vec<u8>>,
    /// The answer to every request.
    pub status: Option<&'static str>,
    /// Hang up after this many bytes of a file.
    pub cut_after: Option<usize>,
    pub ignores_ranges: bool,
    pub corrupts: bool,
    pub requests: Vec<Request>,
}

pub struct Mock {
    pub hub: Hub,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

impl Mock {
    /// Serves `org/name`.
    pub fn new(files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) -> Mock {
        let files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
        let state =
            Arc::new(Mutex::new(State { commit: "a".repeat(40), files, ..State::default() }));
        let (listener, home) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
        let hub = Hub {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            cache: home.path().join("hub"),
            token: None,
            offline: false,
            timeout: Duration::from_secs(60),
        };
        let shared = state.clone();
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let request = read_request(&stream);
                let reply =
                    shared.lock().unwrap().answer(request, stream.local_addr().unwrap().port());
                let _ = stream.write_all(&reply);
            }
        });
        Mock { hub, home, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// The files sent since the last call, each with the byte that was asked for first.
    pub fn take_downloads(&self) -> Vec<(String, usize)> {
        let requests = std::mem::take(&mut self.state().requests).into_iter();
        requests
            .filter_map(|request| {
                Some((request.target.strip_prefix("/store/")?.into(), request.from))
            })
            .collect()
    }
}

impl State {
    fn entries(&self) -> Vec<Value> {
        let entries = self.files.iter().map(|(path, bytes)| {
            let object = [format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat();
            let (oid, size) = (hex(&SHA1_FOR_LEGACY_USE_ONLY, &object), bytes.len());
            let lfs = (!path.ends_with(".json"))
                .then(|| json!({"oid": hex(&SHA256, bytes), "size": size}));
            json!({"type": "file", "path": path, "size": size, "oid": oid, "lfs": lfs})
        });
        entries
            .chain([json!({"type": "directory", "path": "folder.gguf", "oid": self.commit})])
            .collect()
    }

    fn answer(&mut self, request: Request, port: u16) -> Vec<u8> {
        let (target, from, commit) = (request.target.clone(), request.from, self.commit.clone());
        self.requests.push(request);
        if let Some(status) = self.status {
            reply(status, "", b"")
        } else if target == "/api/models/org/name/revision/main" {
            reply("200 OK", "", json!({"sha": commit}).to_string().as_bytes())
        } else if let Some(query) =
            target.strip_prefix(&format!("/api/models/org/name/tree/{commit}?"))
        {
            self.page(query.strip_prefix("page=").map_or(0, |page| page.parse().unwrap()), port)
        } else if let Some(name) = target.strip_prefix(&format!("/org/name/resolve/{commit}/")) {
            // This server again, under another host name, as the real one hands over to a store.
            reply("302 Found", &format!("Location: http://localhost:{port}/store/{name}\r\n"), b"")
        } else if let Some(name) = target.strip_prefix("/store/") {
            self.file(&percent_decode_str(name).decode_utf8().unwrap(), from)
        } else {
            reply("401 Unauthorized", "", b"")
        }
    }

    fn page(&self, page: usize, port: u16) -> Vec<u8> {
        if let Some(listing) = &self.listing {
            return reply("200 OK", "", listing);
        }
        let entries = self.entries();
        let link = format!(
            "Link: <http://localhost:{port}/elsewhere?page={}>; rel=\"next\"\r\n",
            page + 1
        );
        let link = if (page + 1) * PAGE < entries.len() { &link } else { "" };
        reply("200 OK", link, json!(entries.chunks(PAGE).nth(page)).to_string().as_bytes())
    }

    fn file(&self, name: &str, from: usize) -> Vec<u8> {
        let Some(bytes) = self.files.get(name) else { return reply("404 Not Found", "", b"") };
        let from = if self.ignores_ranges { 0 } else { from };
        let body: Vec<u8> =
            bytes.iter().skip(from).map(|byte| byte ^ u8::from(self.corrupts)).collect();
        let mut reply = reply(if from > 0 { "206 Partial Content" } else { "200 OK" }, "", &body);
        reply.truncate(
            reply.len() - body.len().saturating_sub(self.cut_after.unwrap_or(usize::MAX)),
        );
        reply
    }
}

fn read_request(stream: &TcpStream) -> Request {
    let lines = BufReader::new(stream).lines().map(Result::unwrap);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let header = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
    Request {
        target: lines[0].split(' ').nth(1).unwrap().into(),
        from: header("range: bytes=")
            .map_or(0, |range| range.trim_end_matches('-').parse().unwrap()),
        token: header("authorization: Bearer ").map(String::from),
    }
}

fn reply(status: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let len = body.len();
    let head =
        format!("HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {len}\r\n{headers}\r\n");
    [head.as_bytes(), body].concat()
}

fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
