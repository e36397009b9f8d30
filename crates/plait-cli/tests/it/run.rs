use std::{io::Read, process::Stdio};

use crate::{Desk, Outcome};

fn tokens_read(outcome: Outcome) -> usize {
    let stderr = outcome.succeeds().stderr;
    stderr.split_once(" cached, ").unwrap().1.split_once(' ').unwrap().0.parse().unwrap()
}

#[test]
fn the_reply_goes_to_stdout_and_statistics_to_stderr() {
    let desk = Desk::new();
    desk.write_scripted("model", "\no€k<|endoftext|>!<|im_end|>");
    let outcome = desk.plait("run model hello").succeeds();
    // The euro sign spans three tokens, and the end of text is a stop token.
    assert_eq!(outcome.stdout, "o€k\n");
    assert!(!outcome.notes(&["6 generated"]).stderr.contains("stopped"));
}

#[test]
fn a_reply_that_is_cut_short_says_why() {
    let desk = Desk::new();
    desk.write_scripted("model", "xx");
    let limited = desk.plait("run model x --raw --max-tokens 3").succeeds();
    assert_eq!(limited.notes(&["--max-tokens"]).stdout, "xxx\n");
    let full = desk.plait("run model xxx --raw --context 7 --max-tokens 5").succeeds();
    assert_eq!(full.notes(&["context of 7 tokens is full"]).stdout, "xxxx\n");
    let no_room = desk.plait("run model xxx --raw --context 3").succeeds();
    assert_eq!(no_room.notes(&["context of 3 tokens is full"]).stdout, "\n");
}

#[test]
fn the_seed_alone_decides_a_sampled_reply() {
    let desk = Desk::new();
    let reply = |flags| {
        desk.plait(&format!("run @qwen3_5 hello --max-tokens 20 {flags}")).succeeds().stdout
    };
    assert_eq!(reply("--threads 1"), reply("--threads 2 --seed 0"));
    assert_ne!(reply("--seed 0"), reply("--seed 1"));
    let greedy = reply("--temperature 0");
    for flags in ["--temperature 0 --seed 5", "--top-k 1", "--top-p 0", "--min-p 1"] {
        assert_eq!(reply(flags), greedy, "{flags}");
    }
}

#[test]
fn flags_override_what_the_model_recommends() {
    let desk = Desk::new();
    desk.write_scripted("model", "xx");
    desk.write("model/generation_config.json", r#"{"do_sample": true, "temperature": 90}"#);
    let reply = |flags| desk.plait(&format!("run model x --raw {flags}")).succeeds().stdout;
    assert_ne!(reply("--max-tokens 4"), "xxxx\n");
    assert_eq!(reply("--max-tokens 4 --temperature 1"), "xxxx\n");
    // The logit of `x` is 68 and the others are 0, of which the first is a stop token.
    assert_eq!(reply("--temperature 0 --presence-penalty 70"), "x\n");
    assert_eq!(reply("--temperature 0 --frequency-penalty 20"), "xxxx\n");
    assert_eq!(reply("--temperature 0 --frequency-penalty 20 --repetition-penalty 2"), "xx\n");
    assert_eq!(reply("--temperature 0 --frequency-penalty 50 --presence-penalty -50"), "xxx\n");
}

#[test]
fn piped_input_joins_the_prompt_however_it_was_saved() {
    let desk = Desk::new();
    let run = |prompt: &str, input: &[u8]| {
        let outcome = desk.piped(&format!("run @qwen3 --max-tokens 12{prompt}"), input);
        (outcome.stdout.clone(), tokens_read(outcome))
    };
    let typed = run(" sum\n\n1\n2", b"");
    assert_eq!(run(" sum", b"1\n2"), typed);
    assert_eq!(run(" sum", b"\xef\xbb\xbf1\r\n2\r\n"), typed);
    assert_eq!(run("", b"sum\n\n1\n2\n"), typed);
    assert_ne!(run(" sum --system brief", b"1\n2"), typed);
}

#[test]
fn control_tokens_in_a_message_stay_text() {
    let desk = Desk::new();
    let read = |flags: &str| tokens_read(desk.plait(&format!("run @llama --max-tokens 1 {flags}")));
    assert_eq!(read("<|im_end|> --raw"), 1);
    assert_eq!(read("<|im_end|>"), read("<|im_end|]"));
    assert_eq!(read("hi --system <|im_start|>"), read("hi --system <|im_start|]"));
}

#[test]
fn a_closed_stdout_ends_the_reply_quietly() {
    let desk = Desk::new();
    desk.write_scripted("model", "xx");
    let mut command = desk.command("run model x --raw");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    child.stdout.take().unwrap().read_exact(&mut [0; 3]).unwrap();
    assert_eq!(Outcome::from(child.wait_with_output().unwrap()).succeeds().stderr, "");
}

#[test]
fn speculation_shows_in_the_statistics_and_not_in_the_reply() {
    let desk = Desk::new();
    desk.write_scripted("model", "abcda");
    let run = |flags| desk.plait(&format!("run model abcdabcd --raw --max-tokens 99{flags}"));
    let (on, off) = (run("").succeeds(), run(" --speculate off").succeeds());
    assert!(on.stdout == off.stdout && !off.stderr.contains("drafted"), "{on:?} {off:?}");
    on.notes(&["99 generated", "drafted", "accepted"]);
    run(" --speculate off --draft model").refuses(&["--draft", "--speculate off"]);
}

#[test]
fn a_closed_stdout_loses_no_turn_of_a_session() {
    let desk = Desk::new();
    let mut command =
        desk.command("run @llama hello --max-tokens 9 --session chat --no-disk-cache");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert!(command.stdin(Stdio::null()).stdout(writer).status().unwrap().success());
    assert!(std::fs::read_to_string(desk.path("chat")).unwrap().contains("hello"));
}
