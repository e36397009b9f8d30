//! Kernels for devices that the tests may not have.

use plait_gpu::{Api, translate_all};
use plait_plan::Op;
use plait_weights::Format;

use crate::{
    families::{fixture, rounded},
    harness::{Case, each},
};

fn check(what: &str, case: &Case) {
    each([(Api::Metal, "[[kernel]]"), (Api::Cuda, "__global__")], |(api, entry)| {
        let kernels = translate_all(&case.plan, &case.settings, api).unwrap();
        assert!(!kernels.is_empty());
        for (name, source) in kernels {
            let source = String::from_utf8(source).unwrap();
            assert_eq!(source.matches(entry).count(), 1, "{what}, {api}, {name}");
            // Users need no more of CUDA than its compiler.
            assert!(api != Api::Cuda || !source.contains("#include"), "{what}, {name}");
        }
    });
}

#[test]
#[ignore = "takes a minute"]
fn every_operation_translates() {
    each(["deepseek_v4", "gemma4_moe", "qwen3_5", "rwkv_x"], |name| check(name, &rounded(name)));
    check("exact", &fixture("qwen3_5_moe"));
}

#[test]
#[ignore = "takes a minute"]
fn every_format_translates() {
    each(Format::ALL, |&format| {
        let mut case = Case::new(1, 40);
        (case.settings.exact, case.settings.max_rows) = (false, 1);
        let x = case.input(512, -1.0, 1.0);
        let weights = case.matrix(format, 20, 512);
        case.output(Op::Linear { weights, groups: 1 }, &[x]);
        check(&format.to_string(), &case);
    });
}
