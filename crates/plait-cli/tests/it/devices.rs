//! Choosing a device. The tests of GPUs run on the one that `PLAIT_TEST_GPU` names.

use crate::Desk;

#[test]
fn auto_takes_the_default_of_the_list_and_says_so() {
    let desk = Desk::new();
    let list = desk.plait("devices").succeeds().stdout;
    let default = list.lines().find(|line| line.contains("the default")).unwrap();
    assert!(list.contains("\ncpu ") && !default.contains("software"), "{list}");
    let device = format!("device: {}, ", default.split(' ').next().unwrap());
    let line = "run @llama hello --max-tokens 1 --device auto --no-disk-cache";
    desk.plait(line).succeeds().notes(&[&device]);
}

#[test]
fn a_device_that_is_not_there_is_refused() {
    let missing = if cfg!(target_os = "macos") { "cuda" } else { "metal" };
    let line = format!("run @llama hello --device {missing}");
    Desk::new().plait(&line).refuses(&[&format!("no {missing} device")]);
}

#[cfg(all(feature = "gpu", target_os = "linux"))]
mod gpu {
    use std::{env, fs};

    use crate::{Desk, Outcome, read_capture};

    fn on_gpu(desk: &Desk, line: &str) -> Outcome {
        let device = env::var("PLAIT_TEST_GPU").expect("PLAIT_TEST_GPU is set");
        let mut command = desk.command(line);
        command.env("PLAIT_DEVICE", device).env("XDG_CACHE_HOME", desk.path("home"));
        command.output().unwrap().into()
    }

    #[test]
    #[ignore = "needs PLAIT_TEST_GPU"]
    fn a_session_moves_between_the_cpu_and_a_gpu_and_each_keeps_its_own_states() {
        let desk = Desk::new();
        desk.write_scripted("model", "\nok<|im_end|>");
        let line = |text| format!("run model {text} --session chat.json --cache-dir cache");
        desk.plait(&line("one")).succeeds();
        on_gpu(&desk, &line("two")).succeeds().notes(&["tokens: 0 cached"]);
        for outcome in [on_gpu(&desk, &line("three")), desk.plait(&line("four"))] {
            assert!(!outcome.stderr.contains("tokens: 0 cached"), "{outcome:?}");
            assert_eq!(outcome.succeeds().stdout, "ok\n");
        }
        let session = fs::read_to_string(desk.path("chat.json")).unwrap();
        assert!(["one", "two", "three", "four"].iter().all(|text| session.contains(text)));
        assert_eq!(session.matches("\"ok\"").count(), 4);
        assert!(!desk.path("home/plait").exists());
    }

    #[test]
    #[ignore = "needs PLAIT_TEST_GPU"]
    fn kernels_are_kept_listed_and_cleared_unless_the_cache_is_off() {
        let desk = Desk::new();
        let has_kernels = || on_gpu(&desk, "cache").succeeds().stdout.contains("GPU kernels");
        on_gpu(&desk, "run @llama hi --max-tokens 2 --no-disk-cache").succeeds();
        assert!(!desk.path("home/plait").exists());
        on_gpu(&desk, "run @llama hi --max-tokens 2").succeeds();
        assert!(has_kernels());
        on_gpu(&desk, "cache clear").succeeds();
        assert!(!has_kernels());
    }

    #[test]
    #[ignore = "needs PLAIT_TEST_GPU"]
    fn a_model_that_is_all_on_the_cpu_but_its_state_still_agrees() {
        let desk = Desk::new();
        let flags = "@qwen3_5_moe --exact --context 512";
        let capture = |limit: usize| {
            let files = "--tokens @qwen3_5_moe/expected.safetensors --logits --out out";
            on_gpu(&desk, &format!("capture {flags} {files} --gpu-memory {limit}B"))
        };
        capture(1000).refuses(&["does not fit on", "1000 B"]);
        let limits: Vec<usize> = (1..1 << 18).map(|pages| pages << 12).collect();
        let is_refused = |limit: &usize| {
            let info = on_gpu(&desk, &format!("info {flags} --gpu-memory {limit}B"));
            info.succeeds().stdout.contains("does not fit")
        };
        let least = limits[limits.partition_point(is_refused)];
        let expected = read_capture(&crate::fixtures().join("qwen3_5_moe/expected.safetensors")).1;
        // There must be room for the logits too.
        let outcome = capture(least + 4 * expected.len());
        outcome.succeeds().notes(&["on the CPU", "experts", "matrices"]);
        let found = read_capture(&desk.path("out")).1;
        assert!(found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < 1e-3));
    }
}
