//! Many clients, slow clients, and models that misbehave.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::Duration,
};

use plait_engine::Speculation;
use serde_json::{Value, json};

use crate::{
    answers::events,
    asks::{Api, Ask, TRACED, ways},
    desk::{Desk, Settings, noise, wait_until},
    families::{Family, copy_fixture, fixture},
};

in_every_family!(s6_chats_that_overlap_do_not_mix, s7_speculation_changes_no_reply);

fn s6_chats_that_overlap_do_not_mix(family: Family) {
    let ask = |chat: usize| {
        let question =
            format!("{} Your code word is {}.", noise(100, 0), noise(8 + 60 * chat, chat as u64));
        Ask::new(question).traced(120 - 15 * chat)
    };
    let (desk, joined) = (&Desk::new(family), &AtomicUsize::new(0));
    thread::scope(|scope| {
        let chats = TRACED.into_iter().cycle().take(6).enumerate().map(|(chat, way)| {
            // Each joins once those before it have been at work for a while.
            wait_until(|| {
                desk.metric("generated_tokens_total") >= 10 * chat
                    || joined.load(Ordering::SeqCst) == chat
            });
            scope.spawn(move || {
                (way, desk.ask(way, &ask(chat)), joined.fetch_add(1, Ordering::SeqCst))
            })
        });
        for (chat, running) in chats.collect::<Vec<_>>().into_iter().enumerate() {
            let (way, answer, _) = running.join().unwrap();
            answer.assert_same(&Desk::new(family).ask(way, &ask(chat)));
        }
    });
}

fn s7_speculation_changes_no_reply(family: Family) {
    let [on, off] = [Speculation::Untimed, Speculation::Off]
        .map(|speculation| Desk::with(family, Settings { speculation, ..Settings::default() }));
    // The fewer letters a reply may use, the more of the drafts are right.
    for letters in ["X", "XY", "XYZW", ""] {
        let tokens = on.tokenizer.encode_text(letters).unwrap();
        let mut body =
            Ask::new(format!("Copy: {}", letters.repeat(30))).traced(150).body((Api::Chat, false));
        body["logit_bias"] = tokens.iter().map(|token| (token.to_string(), 100)).collect();
        for temperature in [0, 1] {
            (body["temperature"], body["seed"]) = (json!(temperature), json!(7));
            let [with, without] =
                [&on, &off].map(|desk| desk.post(Api::Chat.route(), &body).json());
            assert_eq!(with["choices"], without["choices"]);
        }
    }
    let [drafted, accepted] =
        ["drafted_tokens_total", "accepted_tokens_total"].map(|name| on.metric(name));
    assert!(0 < accepted && accepted < drafted, "{accepted} of {drafted}");
    assert_eq!(off.metric("drafted_tokens_total"), 0);
}

/// For a server whose prompts and replies can outlast any test.
fn roomy() -> Settings {
    let mut settings = Settings::default();
    settings.engine.context = Some(1 << 19);
    settings.server.limits.heartbeat = Duration::from_millis(5);
    settings
}

/// A request whose reply never ends by itself.
fn endless(stream: bool) -> Value {
    json!({"prompt": "Go", "stream": stream, "logit_bias": {"0": -100, "2": -100}})
}

fn rest_of(mut socket: TcpStream) -> String {
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn s13_a_long_prefill_has_heartbeats_stops_on_hang_up_and_resumes() {
    let desk = Desk::with(Family::Thinker, roomy());
    for (seed, way @ (api, stream)) in ways().enumerate() {
        let body = Ask::new(noise(200_000, seed as u64)).body(way);
        let heartbeat = match api {
            Api::Chat => ": working",
            Api::Responses => "event: response.in_progress",
            Api::Messages => "event: ping",
            Api::Ollama => "\"content\":\"\"",
        };
        let mut done = 0;
        for attempt in 0..2 {
            let [read, cached] =
                ["read_tokens_total", "cached_tokens_total"].map(|name| desk.metric(name));
            let socket = desk.begin(api.route(), &body);
            let lines = BufReader::new(&socket).lines().map(Result::unwrap);
            let wanted = if stream { 4 } else { 0 };
            assert_eq!(lines.filter(|line| line.contains(heartbeat)).take(wanted).count(), wanted);
            wait_until(|| desk.metric("read_tokens_total") > read + 1000);
            assert!(desk.metric("cached_tokens_total") - cached >= done);
            drop(socket);
            wait_until(|| desk.log().len() == 2 * seed + attempt + 1);
            assert!(desk.log().last().unwrap().contains("end=client_left"));
            done = desk.metric("read_tokens_total") - read;
            assert!(done < 100_000 && desk.metric("running_replies") == 0);
        }
    }
}

#[test]
fn s15_memory_levels_off_within_its_budget() {
    for name in ["gemma4_e", "qwen3_5"] {
        let (mut settings, budget) = (Settings::default(), 2 << 20);
        settings.engine.checkpoint_bytes = Some(budget);
        let desk = Desk::open(fixture(name), settings);
        for (seed, way) in ways().cycle().take(200).enumerate() {
            desk.ask(way, &Ask::new(noise(300, seed as u64)).at_most(2));
            assert!(desk.metric("state_bytes") <= budget);
        }
        assert!(desk.metric("checkpoint_bytes") > budget / 2);
        assert_eq!(desk.metric("checkpoint_budget_bytes"), budget);
    }
}

/// Serves a fixture in which `change` has been at the BF16 values of every tensor.
fn altered(name: &str, change: impl Fn(&str, &mut [[u8; 2]])) -> Desk {
    let folder = tempfile::tempdir().unwrap();
    copy_fixture(name, folder.path());
    let path = folder.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    let (header, tensors) = safetensors::SafeTensors::read_metadata(&bytes).unwrap();
    for (name, tensor) in
        tensors.tensors().into_iter().filter(|(_, tensor)| tensor.dtype == safetensors::Dtype::BF16)
    {
        let (start, end) = tensor.data_offsets;
        change(&name, bytes[8 + header..][start..end].as_chunks_mut().0);
    }
    fs::write(path, bytes).unwrap();
    Desk::open(folder.path().into(), Settings::default())
}

#[test]
fn s21_activations_beyond_f16_give_finite_logits() {
    for name in ["llama", "qwen3_5", "gemma4_e"] {
        let desk = altered(name, |name, values| {
            if name.contains("up_proj") || name.contains("v_proj") {
                for value in values.iter_mut().filter(|value| **value != [0; 2]) {
                    // Adding to the exponent multiplies by about a million.
                    *value = (u16::from_le_bytes(*value) + (20 << 7)).to_le_bytes();
                }
            }
        });
        let reply = desk
            .post(
                "/v1/completions",
                &json!({"prompt": noise(50, 0), "max_tokens": 8, "logprobs": 1, "temperature": 0}),
            )
            .json();
        let logprobs = reply["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
        assert!(!logprobs.is_empty() && logprobs.iter().all(Value::is_f64), "{reply}");
    }
}

#[test]
fn s21_a_nan_is_an_api_error_and_the_server_lives_on() {
    let desk = altered("qwen3_5", |name, values| {
        // The embedding of `!`, which is token 3.
        if name.contains("embed_tokens") {
            values[3 * 32] = 0x7fc0_u16.to_le_bytes();
        }
    });
    desk.dictate("Fine.<|im_end|>");
    for way @ (api, stream) in ways() {
        let response = desk.post(api.route(), &Ask::new("Hello!").body(way));
        if stream {
            let last = events(&response.body).pop().unwrap();
            let error =
                if api == Api::Responses { &last["response"]["error"] } else { &last["error"] };
            assert!(
                error.to_string().contains("not finite") && !response.body.contains("Fine"),
                "{last}"
            );
        } else {
            response.refuses(500, &["not finite"]);
        }
        assert_eq!(desk.ask(way, &Ask::new("Hello.")).text, "Fine.");
    }
    assert_eq!(desk.log().len(), 16);
}

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let mut settings = roomy();
    settings.server.limits.queue = 3;
    let desk = Desk::with(Family::Plain, settings);
    let waiting = [true, false].map(|stream| desk.begin("/v1/completions", &endless(stream)));
    wait_until(|| desk.metric("running_replies") == 2);
    desk.post("/v1/completions", &json!({"prompt": "a", "n": 2})).refuses(429, &["3"]);
    desk.post("/v1/completions", &json!({"prompt": "a", "n": 9})).refuses(400, &["3"]);
    let last = desk.begin("/v1/completions", &endless(true));
    wait_until(|| desk.metric("running_replies") == 3);
    for way in ways() {
        let refusal = desk.post(way.0.route(), &Ask::new("Hello.").body(way));
        refusal.refuses(429, &["queue of 3"]);
        assert_eq!(refusal.headers["retry-after"], "1");
    }
    assert_eq!(desk.send("GET", "/v1/models", &[], b"").status, 200);
    drop((waiting, last));
    wait_until(|| desk.metric("requests_total{end=\"client_left\"}") == 3);
    assert_eq!(desk.ask((Api::Chat, true), &Ask::new("Hello.").at_most(1)).generated, 1);
}

#[test]
fn clients_that_stall_hold_up_nobody_and_are_dropped() {
    let mut settings = roomy();
    settings.server.limits.patience = Duration::from_millis(500);
    let desk = Desk::with(Family::Plain, settings);
    let mut flood = endless(true);
    // Large chunks soon fill the socket's buffers.
    (flood["model"], flood["logprobs"], flood["n"]) =
        (json!("x".repeat(1000)), json!(20), json!(8));
    let _never_reads = desk.begin("/v1/completions", &flood);
    let [half_head, half_body] =
        ["POST /v1/mess", "POST /v1/messages HTTP/1.1\r\ncontent-length: 9\r\n\r\n{"].map(
            |start| {
                let mut socket = desk.connect();
                socket.write_all(start.as_bytes()).unwrap();
                socket
            },
        );
    ways().for_each(|way| assert_eq!(desk.ask(way, &Ask::new("Hello.").at_most(1)).generated, 1));
    assert!(!rest_of(half_head).contains("200"));
    assert!(rest_of(half_body).starts_with("HTTP/1.1 408"));
    wait_until(|| desk.metric("requests_total{end=\"client_left\"}") == 1);
}

#[test]
fn stopping_lets_replies_finish_and_then_fails_the_rest() {
    let desk = Desk::with(Family::Plain, roomy());
    let mut long = endless(true);
    long["max_tokens"] = json!(1500);
    let (long, _idle) = (desk.begin("/v1/completions", &long), desk.connect());
    wait_until(|| desk.metric("generated_tokens_total") > 0);
    desk.stop();
    assert!(rest_of(long).ends_with("data: [DONE]\n\n"));

    let mut settings = roomy();
    settings.server.limits.drain = Duration::from_millis(20);
    let desk = Desk::with(Family::Plain, settings);
    let sockets = [true, false].map(|stream| desk.begin("/v1/completions", &endless(stream)));
    wait_until(|| desk.metric("running_replies") == 2);
    desk.stop();
    assert!(sockets.map(rest_of).iter().all(|response| response.contains("shutting down")));
}
