use crate::Desk;

#[test]
fn json_has_each_part_that_was_asked_for() {
    let desk = Desk::new();
    let both = desk.plait("bench @qwen3_5_moe --prompt 9 --generate 3 --depth 70 --json").json();
    for key in ["prefill_tps", "decode_tps", "prefill_gops", "decode_gbps", "load_seconds"] {
        assert!(both[key].as_f64().unwrap() > 0.0, "{key} in {both}");
    }
    assert_eq!(both["decode_stage_ms"].as_object().unwrap().len(), 5);
    let one = desk.plait("bench @llama --prompt 0 --generate 2 --repetitions 1 --json").json();
    assert!(one["prefill_tps"].is_null() && one["decode_tps_stddev"] == 0.0, "{one}");
}

#[test]
fn a_bare_config_runs_with_random_weights() {
    let desk = Desk::new();
    desk.write(
        "config.json",
        std::fs::read(crate::fixtures().join("qwen3_5/config.json")).unwrap(),
    );
    desk.plait("bench config.json").refuses(&["config.json", "no weights"]);
    let table = desk.plait("bench config.json --random q4_0 --prompt 4 --generate 2").succeeds();
    for word in ["prefill", "decode", "projections", "feed-forward", "recurrence", "GOP/s"] {
        assert!(table.stdout.contains(word), "{table:?}");
    }
}

#[test]
fn impossible_sizes_are_refused() {
    let desk = Desk::new();
    desk.plait("bench @llama --prompt 0 --generate 0").refuses(&["both 0"]);
    desk.plait("bench @llama --prompt 9 --generate 1 --depth 9 --context 17")
        .refuses(&["18", "17"]);
    desk.plait(&format!("bench @llama --depth {}", usize::MAX)).refuses(&["context"]);
}

#[test]
fn each_of_several_sequences_decodes_after_its_own_prompt() {
    let desk = Desk::new();
    let line = "bench @qwen3_5 --sequences 3 --prompt 70 --generate 4 --depth 2";
    let table = desk.plait(line).succeeds().stdout;
    assert!(table.contains("210 tokens at depth 2") && table.contains("12 tokens at depth 72"));
    let json = desk.plait(&format!("{line} --json")).json();
    assert!(json["sequences"] == 3 && json["decode_tps"].as_f64().unwrap() > 0.0, "{json}");
    desk.plait("bench @llama --sequences 1000").refuses(&["1000", "256"]);
}

#[test]
fn more_sequences_than_tokens_run_together() {
    let line = "bench @llama --sequences 40 --prompt 4 --generate 2 --repetitions 1 --json";
    assert_eq!(Desk::new().plait(line).json()["sequences"], 40);
}

#[test]
fn several_cases_share_one_load() {
    let desk = Desk::new();
    let cases =
        "--case prompt=9 --case generate=2,depth=300 --case sequences=8,prompt=4,generate=2";
    let json = desk.plait(&format!("bench @qwen3_5 {cases} --json")).json();
    let timed = |key: &str| [0, 1, 2].map(|case| json[case][key].is_number());
    assert_eq!(
        [timed("prefill_tps"), timed("decode_tps")],
        [[true, false, true], [false, true, true]]
    );
    assert!(json[1]["depth"] == 300 && json[2]["sequences"] == 8, "{json}");
    let table = desk.plait(&format!("bench @qwen3_5 {cases}")).succeeds().stdout;
    assert!(table.contains("2 tokens at depth 300") && table.contains("16 tokens at depth 4"));
    desk.plait("bench @llama --case size=3").refuses(&["`size`", "prompt"]);
    desk.plait("bench @llama --case depth=3").refuses(&["both 0"]);
    desk.plait("bench @llama --case prompt=3 --depth 2").refuses(&["--depth"]);
}

#[test]
fn a_random_model_runs_with_only_its_first_layers() {
    let desk = Desk::new();
    for family in ["deepseek_v4", "glm_moe_dsa"] {
        let line =
            format!("bench @{family}/config.json --random iq2_xxs+q8_0 --case prompt=2 --json");
        let layers = |flag: &str| desk.plait(&format!("{line}{flag}")).json()[0]["layers"].clone();
        assert!(layers(" --layers 1") == 1 && layers("") != 1);
        assert_eq!(layers(" --layers fit"), layers(""));
    }
    desk.plait("bench @llama --layers 1").refuses(&["--random"]);
}
