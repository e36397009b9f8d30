//! What the server refuses.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use serde_json::{Value, json};

use crate::{
    answers::{Answer, Call, End, events},
    asks::{Api, Ask, Say, ways},
    desk::{Desk, Settings, noise},
    families::Family,
};

in_every_family!(
    s14_an_overlong_prompt_gets_each_apis_overflow_error,
    no_mangled_request_is_a_server_error
);

fn s14_an_overlong_prompt_gets_each_apis_overflow_error(family: Family) {
    let mut settings = Settings::default();
    settings.engine.context = Some(500);
    let (desk, ask) = (Desk::with(family, settings), Ask::new(noise(1000, 0)));
    for way in ways() {
        let response = desk.post(way.0.route(), &ask.body(way));
        let error = if way == (Api::Responses, true) {
            let last = events(&response.body).pop().unwrap();
            assert_eq!((response.status, &last["type"]), (200, &json!("response.failed")));
            last["response"]["error"].clone()
        } else {
            response.refuses(400, &[])["error"].clone()
        };
        let message = error.as_str().or(error["message"].as_str()).unwrap();
        let tokens = message
            .strip_prefix("prompt is too long: ")
            .and_then(|rest| rest.strip_suffix(" tokens > 500 maximum"));
        assert!((1000..1100).contains(&tokens.unwrap().parse().unwrap()));
        match way.0 {
            Api::Chat | Api::Responses => assert_eq!(error["code"], "context_length_exceeded"),
            Api::Messages => assert_eq!(error["type"], "invalid_request_error"),
            Api::Ollama => assert!(error.is_string()),
        }
    }
    for route in ["/v1/completions", "/api/generate"] {
        desk.post(route, &json!({"prompt": noise(1000, 0), "raw": true}))
            .refuses(400, &["100", "> 500"]);
    }
    assert!(desk.count_tokens(&ask) > 1000);
    assert_eq!((desk.metric("read_tokens_total"), desk.log().len()), (0, 10));

    // A prompt that fits is answered for as long as there is room.
    desk.dictate(&noise(300, 1));
    for way in ways() {
        let answer = desk.ask(way, &Ask::new(noise(300, 0)).at_most(32_000));
        assert_eq!((answer.prompt + answer.generated, answer.end), (500, End::Length));
    }
}

const ROUTES: [(&str, &str); 9] = [
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/completions"),
    ("POST", "/v1/responses"),
    ("POST", "/v1/messages"),
    ("POST", "/v1/messages/count_tokens"),
    ("POST", "/api/chat"),
    ("POST", "/api/generate"),
    ("GET", "/v1/models"),
    ("GET", "/metrics"),
];

/// Every route takes this.
const BODY: &[u8] =
    br#"{"messages": [{"role": "user", "content": "a"}], "prompt": "a", "input": "a",
    "max_tokens": 1, "max_output_tokens": 1, "options": {"num_predict": 1}}"#;

#[test]
fn s20_foreign_origins_and_hosts_are_refused_unless_allowed() {
    let mut settings = Settings::default();
    settings.server.allowed_hosts = vec!["docker.test".into()];
    settings.server.allowed_origins = vec!["https://friend.test/".into()];
    let desk = Desk::with(Family::Plain, settings);
    let (own_page, port) = (format!("http://{}", desk.address), desk.address.port());
    let rebound = format!("stranger.test:{port}");
    let foreign: [&[(&str, &str)]; 9] = [
        &[("origin", "https://stranger.test")],
        &[("origin", "null")],
        &[("origin", "http://127.0.0.1:1")],
        &[("origin", "https://friend.test.stranger.test")],
        &[("host", "stranger.test")],
        &[("host", "localhost.stranger.test")],
        &[("host", "127.0.0.1.stranger.test")],
        &[("host", "192.0.2.1")],
        &[("host", &rebound), ("origin", &format!("http://{rebound}"))],
    ];
    for (method, route) in ROUTES.into_iter().chain([("GET", "/"), ("OPTIONS", "/v1/messages")]) {
        for headers in foreign {
            let refusal = desk.send(method, route, headers, BODY);
            refusal.refuses(403, &[&format!("--allow-{}", headers[0].0)]);
            assert!(!refusal.headers.contains_key("access-control-allow-origin"));
        }
    }
    assert_eq!(desk.metric("read_tokens_total"), 0);

    let welcome = [
        ("accept", "*/*"),
        ("origin", &own_page),
        ("host", "LocalHost:1"),
        ("host", "[::1]:80"),
        ("host", "docker.test:8080"),
    ];
    for ((method, route), header) in
        ROUTES.into_iter().flat_map(|route| welcome.map(|header| (route, header)))
    {
        assert_eq!(desk.send(method, route, &[header], BODY).status, 200, "{route} {header:?}");
    }
    let friend = [("origin", "https://friend.test"), ("access-control-request-method", "POST")];
    for (method, body, status) in [("OPTIONS", BODY, 200), ("POST", BODY, 200), ("POST", b"", 400)]
    {
        let response = desk.send(method, "/v1/messages", &friend, body);
        assert_eq!(response.status, status);
        assert_eq!(response.headers["access-control-allow-origin"], "https://friend.test");
    }
}

#[test]
fn a_key_guards_all_but_the_page_and_health() {
    let mut settings = Settings::default();
    settings.server.api_key = Some("sesame".into());
    let desk = Desk::with(Family::Plain, settings);
    for (method, route) in ROUTES {
        for header in [
            ("accept", "*/*"),
            ("authorization", "Bearer sesam"),
            ("authorization", "sesame"),
            ("x-api-key", ""),
        ] {
            desk.send(method, route, &[header], BODY).refuses(401, &["API key"]);
        }
        let either = [("authorization", "Bearer other"), ("x-api-key", "sesame")];
        for headers in [&[("authorization", "bearer sesame")][..], &either] {
            assert_eq!(desk.send(method, route, headers, BODY).status, 200);
        }
    }
    assert!(
        ["/", "/page/chat.js", "/health"]
            .iter()
            .all(|route| desk.send("GET", route, &[], b"").status == 200)
    );
    assert!(!desk.log().concat().contains("sesam"));
}

#[test]
fn bodies_are_limited_in_size_and_depth() {
    let mut settings = Settings::default();
    settings.server.limits.body_bytes = 5000;
    let desk = Desk::with(Family::Thinker, settings);
    let with_more =
        |more: &str| [format!("{{\"unknown\": {more}, ").as_bytes(), &BODY[1..]].concat();
    let nested =
        |depth: usize| with_more(&format!("{}{}", "[".repeat(depth - 1), "]".repeat(depth - 1)));
    for (method, route) in ROUTES.into_iter().filter(|&(method, _)| method == "POST") {
        let send = |body: &[u8]| desk.send(method, route, &[], body);
        send(&with_more(&format!("{:?}", noise(5000, 0)))).refuses(413, &["5000 bytes"]);
        send(&vec![b' '; 20 << 20]).refuses(413, &["5000 bytes"]);
        send(&nested(128)).refuses(413, &["127 levels"]);
        assert_eq!(send(&nested(127)).status, 200);
        assert_eq!(send(&["\u{feff}".as_bytes(), BODY].concat()).status, 200);
        for body in [&b""[..], b"[]", b"{\"a\": \"\xff\"}", &BODY[..30]] {
            send(body).refuses(400, &["JSON"]);
        }
    }
    let deep =
        (0..115).fold(json!({"type": "null"}), |items, _| json!({"type": "array", "items": items}));
    let ask = Ask {
        chosen_tool: Some("f"),
        ..Ask::new("Go.").with_tool("f", json!({"x": deep})).at_most(2)
    };
    assert_eq!(desk.ask((Api::Chat, false), &ask).generated, 2);
}

#[test]
fn images_and_other_mistakes_are_named() {
    let desk = Desk::new(Family::Plain);
    let user = |part: Value| json!([{"role": "user", "content": [part]}]);
    let picture = json!({"type": "image", "source": {"type": "base64", "data": "AA=="}});
    let result = json!({"type": "tool_result", "tool_use_id": "a", "content": [picture]});
    let hello = json!([{"role": "user", "content": "Hello."}]);
    let (chat, images) = (Api::Chat.route(), "images are not supported");
    for (route, body, words) in [
        (chat, json!({"messages": user(json!({"type": "image_url"}))}), images),
        ("/v1/responses", json!({"input": user(json!({"type": "input_image"}))}), images),
        ("/v1/messages", json!({"messages": user(picture)}), images),
        ("/v1/messages", json!({"messages": user(result)}), images),
        ("/api/chat", json!({"messages": [{"role": "user", "images": ["AA=="]}]}), images),
        ("/api/generate", json!({"prompt": "a", "images": ["AA=="]}), images),
        (chat, json!({"messages": user(json!({"type": "input_audio"}))}), "input_audio"),
        (chat, json!({"messages": []}), "at least one message"),
        (chat, json!({"messages": [{"role": "robot"}]}), "messages[0].role"),
        (chat, json!({"messages": hello, "temperature": "hot"}), "temperature"),
        (chat, json!({"messages": hello, "top_p": 2}), "top-p"),
        (chat, json!({"messages": hello, "n": 0}), "1 to 128"),
        (chat, json!({"messages": hello, "stop": vec!["ab"; 3000]}), "4096 bytes"),
        (chat, json!({"messages": hello, "model": "a".repeat(2000)}), "1024 bytes"),
        (chat, json!({"messages": hello, "max_tokens": -5}), "max_tokens"),
        (chat, json!({"messages": hello, "logit_bias": {"999": 1}, "stream": true}), "token 999"),
        (chat, json!({"messages": hello, "logprobs": true, "top_logprobs": 21}), "20"),
        (chat, json!({"messages": hello, "tool_choice": "required"}), "no tools"),
        ("/v1/completions", json!({"prompt": [999]}), "token 999"),
        ("/v1/completions", json!({"prompt": "a", "echo": true}), "echo"),
        (
            "/v1/responses",
            json!({"input": "a", "previous_response_id": "resp_1"}),
            "previous_response_id",
        ),
    ] {
        desk.post(route, &body).refuses(400, &[words]);
    }
    desk.send("GET", "/v1/embeddings", &[], b"").refuses(404, &[]);
    assert_eq!(desk.send("GET", "/v1/messages", &[], b"").refuses(405, &[])["type"], "error");
}

fn no_mangled_request_is_a_server_error(family: Family) {
    let mut settings = Settings::default();
    settings.engine.context = Some(1800);
    let (desk, mut random) = (Desk::with(family, settings), StdRng::seed_from_u64(6));
    desk.dictate(&family.reply("Yes."));
    let mut ask = Ask::new("Go.").with_tool("f", json!({"x": {"type": "string"}})).at_most(3);
    let call = Call { id: "a".into(), name: "f".into(), arguments: json!({"x": "y"}) };
    ask.hear(
        &Answer { reasoning: "r".into(), text: "t".into(), calls: vec![call], ..Answer::default() },
        "z",
    );
    ask.says.push(Say::System("s".into()));
    ask.stop.push("HALT".into());
    let odd = json!([
        null, true, -1, 0, 1e308, u64::MAX, "", "\u{0}", "assistant", [], [[]], [null], {},
        {"type": "x"},
    ]);
    let mut statuses = Vec::new();
    for way in ways().cycle().take(400) {
        let mut body = ask.body(way);
        mangle(&mut body, odd.as_array().unwrap().choose(&mut random).unwrap(), &mut random);
        let response = desk.post(way.0.route(), &body);
        assert!(matches!(response.status, 200 | 400), "{body}: {}", response.body);
        statuses.push(response.status);
    }
    assert!(statuses.contains(&200) && statuses.contains(&400));
    assert_eq!(desk.metric("requests_total{end=\"server_error\"}"), 0);
}

/// Puts `odd` somewhere within `value`, more often where there is much.
fn mangle(value: &mut Value, odd: &Value, random: &mut StdRng) {
    let mut left = random.random_range(0..value.to_string().len());
    let members: Vec<&mut Value> = match value {
        Value::Array(items) => items.iter_mut().collect(),
        Value::Object(members) => members.values_mut().collect(),
        _ => Vec::new(),
    };
    let is_hit = |member: &&mut Value| {
        left.checked_sub(member.to_string().len()).map(|rest| left = rest).is_none()
    };
    match members.into_iter().find(is_hit) {
        Some(member) => mangle(member, odd, random),
        None => *value = odd.clone(),
    }
}
