//! `plait serve` and `plait launch`.

use std::{
    fs,
    io::{BufRead, BufReader, Lines, Read},
    net::TcpListener,
    os::unix::fs::PermissionsExt,
    process::{Child, ChildStderr, Command, Stdio},
};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::{Desk, Outcome};

/// A running `plait`, which is killed if the test fails.
struct Running {
    child: Child,
    notes: Lines<BufReader<ChildStderr>>,
}

impl Running {
    fn new(mut command: Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).stdin(Stdio::piped()).spawn().unwrap();
        Self { notes: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// What follows `start` in the next line that has it.
    fn after(&mut self, start: &str) -> String {
        self.notes.find_map(|line| Some(line.unwrap().split_once(start)?.1.into())).unwrap()
    }

    fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    fn status(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
    }
}

/// The body of a completion that does not end before `max_tokens`.
fn complete(address: &str, key: &str, mut body: Value) -> Result<impl Read + use<>, ureq::Error> {
    body["logit_bias"] = json!({"0": -100, "2": -100});
    let agent = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let request = agent.post(format!("{address}/v1/completions")).header("x-api-key", key);
    Ok(request.send(body.to_string())?.into_body().into_reader())
}

#[test]
fn sigterm_finishes_replies_and_saves_the_cache() {
    let (desk, prompt) = (Desk::new(), "A prompt that is worth keeping. ".repeat(4));
    let start = || {
        let mut server =
            Running::new(desk.command("serve @qwen3_5 --port 0 --cache-dir cache --threads 1"));
        (server.after("listening on "), server)
    };
    let (address, mut server) = start();
    assert!(address.starts_with("http://127.0.0.1:"));
    let stream =
        complete(&address, "", json!({"prompt": prompt, "max_tokens": 2000, "stream": true}));
    server.signal(Signal::TERM);
    assert!(std::io::read_to_string(stream.unwrap()).unwrap().ends_with("data: [DONE]\n\n"));
    assert!(server.after("end=length").contains("generated=2000"));
    assert_eq!(server.status(), Some(0));

    let (address, server) = start();
    let reply = complete(&address, "", json!({"prompt": prompt, "max_tokens": 1})).unwrap();
    let usage = &serde_json::from_reader::<_, Value>(reply).unwrap()["usage"];
    assert_eq!(
        usage["prompt_tokens_details"]["cached_tokens"],
        usage["prompt_tokens"].as_u64().unwrap() - 1
    );
    server.signal(Signal::INT);
    assert_eq!(server.status(), Some(0));
}

#[test]
fn the_key_may_come_from_the_environment_and_a_second_signal_quits() {
    let desk = Desk::new();
    let mut command =
        desk.command("serve @llama --port 0 --no-disk-cache --context 500000 --threads 1");
    command.env("PLAIT_API_KEY", "sesame");
    let mut server = Running::new(command);
    let (address, endless) =
        (server.after("listening on "), json!({"prompt": "a", "stream": true}));
    assert!(matches!(complete(&address, "", endless.clone()), Err(ureq::Error::StatusCode(401))));
    let _stream = complete(&address, "sesame", endless).unwrap();
    server.signal(Signal::INT);
    server.after("stopping");
    server.signal(Signal::INT);
    assert_eq!(server.status(), Some(1));
}

#[test]
fn unsafe_or_impossible_settings_are_refused_at_the_start() {
    let (desk, taken) = (Desk::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = taken.local_addr().unwrap().port().to_string();
    let serve = |flags: &str| desk.plait(&format!("serve @gemma4_e --no-disk-cache {flags}"));
    serve("--port 0 --host 0.0.0.0").refuses(&["--api-key", "--no-api-key"]);
    serve("--port 0 --host [::]").refuses(&["--api-key"]);
    serve("--port 0 --api-key=").refuses(&["empty"]);
    serve(&format!("--port {port}")).refuses(&["cannot listen", &port]);
    serve("--port 0 --cache-memory 900TiB").refuses(&["900.0 TiB", "does not fit"]);
    serve("--port 0 --top-p 3").refuses(&["top-p"]);
}

impl Desk {
    /// `plait launch` with a shell script as the only program, and a home of its own.
    fn launch(&self, agent: &str, script: &str, arguments: &str) -> Command {
        let help = r#"[ "$1" = --help ] && echo --no-daemon --standalone && exit"#;
        // A child of another test may hold a new file open, which would keep it from being run.
        self.write("script", format!("#!/bin/sh\n{help}\n{script}"));
        self.write("home/settings", "mine");
        fs::create_dir_all(self.path("bin")).unwrap();
        let program = self.path(&format!("bin/{agent}"));
        assert!(
            Command::new("cp").arg(self.path("script")).arg(&program).status().unwrap().success()
        );
        fs::set_permissions(program, fs::Permissions::from_mode(0o700)).unwrap();
        let flags = "--no-disk-cache --threads 1 --context 40000 --log log";
        let mut command = self.command(&format!("launch {agent} @llama {flags} -- {arguments}"));
        command.env_clear().env("PATH", self.path("bin")).env("HOME", self.path("home"));
        command
    }
}

#[test]
fn each_agent_is_told_the_address_the_key_and_the_context() {
    for (agent, flag) in
        [("claude", "--settings"), ("codex", "--no-daemon"), ("opencode", "--standalone")]
    {
        let desk = Desk::new();
        let script = r#"told="$(export -p) $*"; echo $told >&2; read line; exit 7"#;
        let mut running = Running::new(desk.launch(agent, script, "--own flag"));
        let told = running.after("export ");
        let word = |start: &str, length| {
            let rest = told
                .split(start)
                .skip(1)
                .map(|rest| rest.split(|c: char| !c.is_alphanumeric()).next().unwrap());
            format!("{start}{}", rest.into_iter().find(|rest| rest.len() >= length).unwrap())
        };
        let (address, key) = (word("http://127.0.0.1:", 1), word("plait-", 24));
        assert!(
            told.contains("40000") && told.contains(flag) && told.ends_with("--own flag"),
            "{told}"
        );
        let body = json!({"prompt": "a", "max_tokens": 1});
        assert!(
            complete(&address, "", body.clone()).is_err() && complete(&address, &key, body).is_ok()
        );
        drop(running.child.stdin.take());
        assert_eq!(running.status(), Some(7));
        assert!(fs::read_to_string(desk.path("log")).unwrap().contains("end=length"));
        assert_eq!(desk.path("home").read_dir().unwrap().count(), 1);
    }
}

#[test]
fn launch_leaves_ctrl_c_to_the_agent_and_passes_on_sigterm() {
    let desk = Desk::new();
    let script = "trap 'exit 9' TERM; echo ready >&2; while :; do /bin/sleep 0.01; done";
    let mut running = Running::new(desk.launch("codex", script, "x"));
    running.after("ready");
    running.signal(Signal::INT);
    running.signal(Signal::TERM);
    assert_eq!(running.status(), Some(9));
}

#[test]
fn a_missing_agent_is_named_before_the_model_is_loaded() {
    let desk = Desk::new();
    let output = desk.command("launch claude no-such-model").env("PATH", desk.path("bin")).output();
    Outcome::from(output.unwrap()).refuses(&["claude is not on your PATH", "npm install"]);
    desk.plait("launch emacs @llama").refuses(&["claude, codex or opencode"]);
}
