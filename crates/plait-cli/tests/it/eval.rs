use serde_json::json;

use crate::{Desk, read_capture};

/// Two windows of 40 tokens and a remainder.
const TEXT: &str =
    "0123456789!#$%&()*+,-./:;<=>?@[]^_{|}~ABCDEFGHIJKLMNOPQRSTUVWXYZ9876543210ZYXWVUTSRQPONMLKJIH";

fn log_probabilities(logits: &[f32]) -> Vec<f64> {
    let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
    logits.iter().map(|&logit| f64::from(logit) - total.ln()).collect()
}

#[test]
fn scores_are_those_of_the_captured_logits() {
    let desk = Desk::new();
    let (mut surprise, mut divergence, mut agreed) = (0.0, 0.0, 0.0);
    for window in TEXT.as_bytes().chunks_exact(40) {
        desk.write("window", window);
        let [(tokens, ours), (_, theirs)] = ["--quantize q4", "--exact"].map(|flags| {
            desk.plait(&format!("capture @qwen3_5 --text window --logits --out out {flags}"))
                .succeeds();
            read_capture(&desk.path("out"))
        });
        let width = ours.len() / 40;
        for position in 20..39 {
            let [ours, theirs] =
                [&ours, &theirs].map(|all| log_probabilities(&all[position * width..][..width]));
            let best = |row: &[f64]| (0..width).max_by(|&a, &b| row[a].total_cmp(&row[b]));
            surprise -= ours[tokens[position + 1] as usize];
            divergence += ours.iter().zip(&theirs).map(|(q, p)| p.exp() * (p - q)).sum::<f64>();
            agreed += f64::from(best(&ours) == best(&theirs));
        }
    }
    desk.write("text", TEXT);
    let line = "eval @qwen3_5 --quantize q4 --text text --against @qwen3_5 --context 40 --json";
    let scores = desk.plait(line).notes(&["2 of 16 windows"]).json();
    assert_eq!((&scores["chunks"], &scores["scored"]), (&json!(2), &json!(38)));
    let expected = [(surprise / 38.0).exp(), divergence / 38.0, agreed / 38.0];
    for (key, expected) in ["perplexity", "kl", "top1"].into_iter().zip(expected) {
        assert!((scores[key].as_f64().unwrap() / expected - 1.0).abs() < 1e-4, "{key}: {expected}");
    }
}

#[test]
fn windows_have_512_tokens_whatever_the_step() {
    let desk = Desk::new();
    desk.write_scripted("model", "xyx");
    desk.write("text", "xy".repeat(600));
    let scores = desk.plait("eval model --text text --chunks 1 --context 4096 --json").json();
    assert_eq!(scores, json!({ "perplexity": 1.0, "chunks": 1, "window": 512, "scored": 255 }));
    let table = desk.plait("eval model --text text --against model").succeeds().stdout;
    assert!(table.contains("510 tokens") && table.contains("100.00%"), "{table}");
}

#[test]
fn short_texts_and_other_vocabularies_are_refused() {
    let desk = Desk::new();
    desk.write("text", TEXT);
    desk.plait("eval @llama --text text").refuses(&["text has 93 tokens", "512"]);
    desk.plait("eval @llama --text text --context 2").refuses(&["at least 3"]);
    desk.plait("eval @llama --text absent").refuses(&["absent"]);

    desk.copy_model("llama", "other", json!({}));
    let tokenizer = std::fs::read_to_string(desk.path("other/tokenizer.json")).unwrap();
    let mut tokenizer: serde_json::Value = serde_json::from_str(&tokenizer).unwrap();
    let ids = &mut tokenizer["model"]["vocab"];
    (ids["A"], ids["B"]) = (ids["B"].clone(), ids["A"].clone());
    desk.write("other/tokenizer.json", tokenizer.to_string());
    desk.plait("eval @llama --text text --context 40 --against other").refuses(&["vocabularies"]);
}
