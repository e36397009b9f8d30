//! The interactive chat, through a pseudo-terminal.

use std::time::Duration;

use rexpect::{
    process::WaitStatus,
    session::{PtySession, spawn_command},
};

use crate::Desk;

struct Chat(PtySession);

impl Chat {
    fn start(desk: &Desk, script: &str, flags: &str) -> Self {
        desk.write_scripted("model", script);
        let mut command = desk.command(&format!("run model {flags}"));
        command.env("TERM", "xterm");
        Self(spawn_command(command, Some(60_000)).unwrap())
    }

    fn type_keys(&mut self, keys: &str) {
        self.0.send(keys).unwrap();
        self.0.flush().unwrap();
    }

    fn say(&mut self, line: &str) {
        self.0.exp_string("> ").unwrap();
        self.type_keys(&format!("{line}\r"));
        // The editor ends its line when it is done.
        self.0.exp_string("\n").unwrap();
    }

    /// The tokens that the next reply cached and read.
    fn usage(&mut self) -> (usize, usize) {
        self.0.exp_string("tokens: ").unwrap();
        let [cached, read] = [" cached, ", " read"].map(|end| self.0.exp_string(end).unwrap());
        (cached.parse().unwrap(), read.parse().unwrap())
    }

    fn leave(mut self) {
        self.0.exp_string("> ").unwrap();
        self.type_keys("\x04");
        self.0.exp_eof().unwrap();
        assert!(matches!(self.0.process().wait().unwrap(), WaitStatus::Exited(_, 0)));
    }
}

#[test]
fn each_turn_reads_only_its_new_tokens() {
    let desk = Desk::new();
    let mut chat = Chat::start(&desk, "\nok<|im_end|>", "--system brief");
    chat.say("first");
    chat.0.exp_string("ok").unwrap();
    let (cached, first) = chat.usage();
    assert_eq!(cached, 0);
    chat.say("second");
    assert_eq!(chat.usage().0, first + "ok".len());
    chat.say("/clear");
    // Up twice, past `/clear` and `second`, and once more.
    chat.say("\x1b[A\x1b[A\x1b[A");
    assert_eq!(chat.usage(), (first - 1, 1));
    chat.leave();
}

#[test]
fn ctrl_c_stops_the_reply_and_the_chat_goes_on() {
    let desk = Desk::new();
    let mut chat = Chat::start(&desk, "\nxx", "--threads 1");
    for turn in 0..2 {
        chat.say("go");
        chat.0.exp_string("xxx").unwrap();
        chat.type_keys("\x03");
        chat.0.exp_string("stopped: interrupted").unwrap();
        assert_eq!(chat.usage().0 > 0, turn > 0);
    }
    chat.leave();
}

#[test]
fn ctrl_c_stops_a_long_prefill() {
    const TOKENS: usize = 100_000;
    let desk = Desk::new();
    let mut chat =
        Chat::start(&desk, "\nxx", &format!("--threads 1 --system {}", "y".repeat(TOKENS)));
    chat.say("go");
    // Nothing shows when the editor has let go of the terminal, so press until there is an answer.
    let mut shown = String::new();
    for _ in 0..600 {
        chat.type_keys("\x03");
        std::thread::sleep(Duration::from_millis(100));
        shown.extend(std::iter::from_fn(|| chat.0.try_read()));
        if shown.contains("generated") {
            break;
        }
    }
    assert!(shown.contains("stopped: interrupted") && shown.contains(" 0 generated"), "{shown}");
}

#[test]
fn a_message_that_does_not_fit_is_refused_and_forgotten() {
    let desk = Desk::new();
    let mut chat = Chat::start(&desk, "\nok<|im_end|>", "--context 40");
    chat.say(&"y".repeat(50));
    chat.0.exp_string("more than the context of 40").unwrap();
    chat.say("hi");
    chat.0.exp_string("ok").unwrap();
    chat.usage();
    chat.leave();
}
