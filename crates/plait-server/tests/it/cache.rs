//! Cache hits that survive real clients.

use std::{fs, path::Path};

use serde_json::json;

use crate::{
    answers::Answer,
    asks::{Api, Ask, Say, TRACED, ways},
    desk::{Desk, Settings, noise},
    families::Family,
};

const CHAT: (Api, bool) = (Api::Chat, false);

in_every_family!(
    s1_prompts_that_part_late_share_their_start,
    s2_a_turn_computes_only_what_is_new,
    s3_late_system_messages_stay_in_place,
    s4_the_billing_block_is_dropped,
    s5_the_cache_survives_a_restart,
    an_edited_call_stays_edited,
);

fn s1_prompts_that_part_late_share_their_start(family: Family) {
    let (desk, start) = (Desk::new(family), noise(2000, 1));
    for (minute, way) in TRACED.into_iter().take(3).enumerate() {
        let ask = Ask::new(format!("{start} 12:0{minute}")).traced(12);
        let answer = desk.ask(way, &ask);
        assert!(minute == 0 || answer.cached > answer.prompt * 8 / 10, "{answer:?}");
        answer.assert_same(&Desk::new(family).ask(way, &ask));
    }
    let line = &desk.log()[1];
    assert!(
        line.contains("parts from an earlier one at token 20") && line.contains("in the messages"),
        "{line}"
    );
}

fn s2_a_turn_computes_only_what_is_new(family: Family) {
    let desk = Desk::new(family);
    let habits = [(true, true), (true, false), (false, false)];
    let cases = ways().flat_map(|way| habits.map(|habit| (way, habit)));
    for (seed, (way, (thinking, returns_reasoning))) in cases.enumerate() {
        let mut ask = Ask { thinking, ..Ask::new(noise(200, seed as u64)) };
        let reasoning =
            if thinking { family.reasoned("Let me see.") } else { family.unreasoned().into() };
        desk.dictate(&format!("{reasoning}It is so.{}", family.end()));
        let mut earlier = None::<Answer>;
        for _ in 0..3 {
            let mut answer = desk.ask(way, &ask);
            assert_eq!(
                answer.said(),
                (if thinking { "Let me see." } else { "" }, "It is so.", vec![])
            );
            // The tags that open a reply count as part of it.
            let is_enough = |earlier: Answer| answer.cached + 30 >= earlier.prompt;
            assert!(earlier.replace(answer.clone()).is_none_or(is_enough), "{answer:?}");
            if !returns_reasoning {
                answer.reasoning.clear();
            }
            ask.hear(&answer, "");
            ask.says.push(Say::User(noise(60, 99)));
        }
    }
}

fn agent(family: Family, seed: usize) -> Ask {
    let properties = json!({"path": {"type": "string"}, "limit": {"type": "integer"}});
    let ask = Ask::new(noise(80, seed as u64)).with_tool("read", properties);
    Ask { thinking: family.keeps_reasoning(), ..ask }
}

/// All of the earlier prompt and reply were cached, but for the token that ended the turn.
#[track_caller]
fn assert_continues(family: Family, answer: &Answer, earlier: &Answer) {
    // RWKV's format drops the tags that open a reply, so there the reply is read again.
    let ending =
        if family == Family::Rwkv { "<think></think".len() + earlier.generated } else { 1 };
    assert!(answer.cached + ending >= earlier.prompt + earlier.generated, "{earlier:?} {answer:?}");
}

fn s3_late_system_messages_stay_in_place(family: Family) {
    let desk = Desk::new(family);
    for (seed, way) in ways().enumerate() {
        let (mut ask, mut answers) = (agent(family, seed), Vec::<Answer>::new());
        ask.says.insert(0, Say::System("Be brief.".into()));
        for turn in 0..4 {
            desk.dictate(&family.agent_reply("read", &json!({"path": "a.rs", "limit": turn})));
            let answer = desk.ask(way, &ask);
            if let Some(earlier) = answers.last() {
                assert_continues(family, &answer, earlier);
            }
            assert!(answers.iter().all(|earlier| earlier.calls[0].id != answer.calls[0].id));
            ask.hear(&answer, &format!("result {turn}"));
            ask.says.push(Say::System(format!("reminder {turn}")));
            answers.push(answer);
        }
        let prompt = desk.last_prompt_text();
        let texts = (0..3).flat_map(|turn| [format!("result {turn}"), format!("reminder {turn}")]);
        assert!(texts.map(|text| prompt.find(&text).unwrap()).is_sorted(), "{prompt}");
    }
}

#[test]
fn a_reminder_beside_a_result_is_no_new_question() {
    let (family, way, mut ask) =
        (Family::Thinker, (Api::Messages, true), agent(Family::Thinker, 0));
    let desk = Desk::new(family);
    desk.dictate(&family.agent_reply("read", &json!({"path": "a.rs"})));
    let first = desk.ask(way, &ask);
    ask.hear(&first, "fn main() {}");
    let mut body = ask.body(way);
    let reminder = json!({"type": "text", "text": "<system-reminder>Go on.</system-reminder>"});
    body["messages"][2]["content"].as_array_mut().unwrap().push(reminder);
    assert_continues(family, &Answer::read(way, &desk.post(way.0.route(), &body)), &first);
    assert!(desk.last_prompt_text().contains("Go on."));
}

fn s4_the_billing_block_is_dropped(family: Family) {
    let (desk, way) = (Desk::new(family), (Api::Messages, true));
    let header = |version| format!("x-anthropic-billing-header: cc_version={version};");
    let systems = [
        json!([{"type": "text", "text": header(1)}, {"type": "text", "text": "Be brief."}]),
        json!([
            {"type": "text", "text": header(2)},
            {"type": "text", "text": "Be brief.", "cache_control": {}},
        ]),
        json!(format!("{}\nBe brief.", header(3))),
    ];
    let mut first_prompt = None;
    for system in systems {
        let mut body = agent(family, 0).at_most(4).body(way);
        body["system"] = system;
        let answer = Answer::read(way, &desk.post(way.0.route(), &body));
        assert_eq!(answer.cached, if first_prompt.is_some() { answer.prompt - 1 } else { 0 });
        assert_eq!(first_prompt.get_or_insert(desk.last_prompt()), &desk.last_prompt());
        assert_eq!(
            desk.post("/v1/messages/count_tokens?beta=true", &body).json()["input_tokens"],
            answer.prompt
        );
    }
    assert!(
        desk.last_prompt_text().contains("Be brief.")
            && !desk.last_prompt_text().contains("billing")
    );
}

/// Dictates a call in tokens that the tokenizer would never choose, so only a record repeats them.
fn dictate_odd_call(desk: &Desk, family: Family) {
    let reply = family.agent_reply("read", &json!({"path": "the.rs", "limit": 5}));
    let pieces = reply.split_at(reply.find("he.rs").unwrap());
    desk.dictate_tokens(
        [pieces.0, pieces.1].map(|piece| desk.tokenizer.encode_raw(piece).unwrap()).concat(),
    );
}

fn an_edited_call_stays_edited(family: Family) {
    let desk = Desk::new(family);
    dictate_odd_call(&desk, family);
    for (seed, way) in ways().enumerate() {
        let mut first = desk.ask(way, &agent(family, seed));
        let mut ask = agent(family, seed);
        ask.hear(&first, "done");
        let second = desk.ask(way, &ask);
        assert_continues(family, &second, &first);
        assert!(way.0 != Api::Messages || desk.count_tokens(&ask) == second.prompt);

        first.calls[0].arguments["path"] = json!("other.rs");
        let mut ask = agent(family, seed);
        ask.hear(&first, "done");
        desk.ask(way, &ask);
        let prompt = desk.last_prompt_text();
        assert!(prompt.contains("other.rs") && !prompt.contains("the.rs"), "{prompt}");
    }
}

fn s5_the_cache_survives_a_restart(family: Family) {
    let folder = tempfile::tempdir().unwrap();
    let settings = Settings { cache_folder: Some(folder.path().into()), ..Settings::default() };
    let (desk, mut ask) = (Desk::with(family, settings.clone()), agent(family, 0));
    dictate_odd_call(&desk, family);
    let first = desk.ask(CHAT, &ask);
    ask.hear(&first, "done");
    let ask = ask.traced(12);
    drop(desk);

    let restarted = Desk::with(family, settings.clone());
    let second = restarted.ask(CHAT, &ask);
    assert_continues(family, &second, &first);
    let uninterrupted = Desk::new(family);
    dictate_odd_call(&uninterrupted, family);
    uninterrupted.ask(CHAT, &agent(family, 0));
    uninterrupted.dictate("");
    second.assert_same(&uninterrupted.ask(CHAT, &ask));
    drop(restarted);

    let other = Desk::open(crate::families::fixture("qwen3_5_moe"), settings.clone());
    assert_eq!(other.ask(CHAT, &ask).cached, 0);
    assert!(other.log().last().unwrap().contains("miss="));
    drop(other);

    cut_files_short(folder.path());
    let damaged = Desk::with(family, settings);
    let cold = damaged.ask(CHAT, &ask);
    assert_eq!(cold.cached, 0);
    cold.assert_same(&Desk::new(family).ask(CHAT, &ask));
    assert!(damaged.log().iter().any(|line| line.contains("note: ")), "{:?}", damaged.log());
}

fn cut_files_short(folder: &Path) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            cut_files_short(&path);
        } else {
            let bytes = fs::read(&path).unwrap();
            fs::write(path, &bytes[..bytes.len() / 2]).unwrap();
        }
    }
}

#[test]
fn the_log_says_that_instructions_changed_and_quotes_nothing() {
    let desk = Desk::new(Family::Thinker);
    desk.dictate(&Family::Thinker.reply("CONFIDENTIAL"));
    for day in ["Monday", "Friday"] {
        let mut ask = Ask::new("CONFIDENTIAL");
        ask.says.insert(0, Say::System(format!("{} It is {day}. CONFIDENTIAL", noise(100, 0))));
        desk.ask(CHAT, &ask);
    }
    desk.post("/v1/chat/completions?CONFIDENTIAL", &json!({"messages": "CONFIDENTIAL"}))
        .refuses(400, &[]);
    let log = desk.log();
    assert_eq!(log.len(), 3, "{log:?}");
    assert!(log[1].contains("in the instructions or tools") && log[1].contains("first_token_ms="));
    assert!(log[2].ends_with("/v1/chat/completions end=invalid_request status=400"));
    assert!(!log.concat().contains("CONFIDENTIAL"));
}
