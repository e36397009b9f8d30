//! Good files of every container.

use plait_weights::{Checkpoint, Container, Format};
use serde_json::json;

use crate::{assert_refused, fixture_bytes, folder_of, matrix, one_tensor, open, outside};

#[test]
fn gguf_reads_the_same_whole_or_from_any_shard() {
    for name in ["small.gguf", "split-00001-of-00003.gguf", "split-00003-of-00003.gguf"] {
        let file = open(name);
        let config = file.config();
        assert_eq!(file.container(), Container::Gguf);
        assert_eq!(config["general.architecture"], "fixture");
        assert_eq!(config["fixture.attention.head_count_kv"], json!([4, 0]));
        assert_eq!(config["fixture.attention.layer_norm_rms_epsilon"], f64::from(1e-6f32));
        assert_eq!(config["fixture.negative"], -3);
        assert_eq!(config["fixture.large"], (1u64 << 63) + 1);
        assert_eq!(config["tokenizer.ggml.add_bos_token"], true);
        assert_eq!(config.get("tokenizer.ggml.tokens"), None);

        assert_eq!(file.strings("tokenizer.ggml.tokens").unwrap().unwrap()[19], "é19");
        assert_eq!(file.floats("tokenizer.ggml.scores").unwrap().unwrap()[19], 9.5);
        assert_eq!(file.integers("tokenizer.ggml.token_type").unwrap().unwrap()[17], 2);
        assert_eq!(file.strings("absent").unwrap(), None);
        assert_refused(file.floats("tokenizer.ggml.tokens"), &["tokenizer.ggml.tokens", "floats"]);

        let cube = matrix(&file, "cube");
        assert_eq!(file.tensors().count(), 5);
        assert_eq!(file.tensor("cube").unwrap().shape(), [2, 3, 4]);
        assert_eq!(
            (cube.rows(), cube.slice_rows(5..6).to_f32()),
            (6, vec![20.0, 21.0, 22.0, 23.0])
        );
        assert_eq!(matrix(&file, "blocks").format(), Format::Q4_0);
        assert_eq!(file.tensor("ids").unwrap().to_integers().unwrap(), [-1, 7]);
        assert_refused(file.tensor("ternary").unwrap().matrix(), &[".gguf", "ternary", "TQ2_0"]);
    }
}

#[test]
fn sharded_safetensors_open_from_the_folder_or_any_shard() {
    let (first, second) = (one_tensor("a", 1.0), one_tensor("b", 2.0));
    let folder = folder_of(&[
        (
            "model.safetensors.index.json",
            br#"{"weight_map":{"a":"1.safetensors","b":"2.safetensors"}}"#,
        ),
        ("1.safetensors", &first),
        ("2.safetensors", &second),
        ("other.safetensors", &one_tensor("c", 3.0)),
        ("config.json", "\u{feff}{\r\n\"model_type\": \"llama\"}".as_bytes()),
        ("chat_template.jinja", "\u{feff}hi".as_bytes()),
    ]);
    let open = |name| Checkpoint::open(&folder.path().join(name)).unwrap();
    for file in ["", "2.safetensors", "model.safetensors.index.json"].map(open) {
        assert_eq!(file.container(), Container::Safetensors);
        assert_eq!(file.config()["model_type"], "llama");
        assert_eq!(file.file_bytes(), (first.len() + second.len()) as u64);
        let values: Vec<_> = file.tensors().flat_map(|tensor| tensor.to_f32().unwrap()).collect();
        assert_eq!(values, [1.0, 2.0]);
        assert_eq!(file.sibling_text("chat_template.jinja").unwrap().unwrap(), "hi");
        assert_eq!(file.sibling_json("tokenizer.json").unwrap(), None);
    }
    assert_eq!(matrix(&open("other.safetensors"), "c").to_f32(), [3.0]);
    let bare = open("config.json");
    assert_eq!((bare.container(), bare.tensors().count()), (Container::ConfigOnly, 0));
    assert_eq!(bare.config()["model_type"], "llama");
}

fn assert_same_tensors(file: &Checkpoint, expected: &Checkpoint) {
    assert_eq!(file.tensors().count(), expected.tensors().count());
    for (tensor, expected) in file.tensors().zip(expected.tensors()) {
        assert_eq!((tensor.name(), tensor.shape()), (expected.name(), expected.shape()));
        assert_eq!(tensor.format(), expected.format(), "{tensor:?}");
        assert_eq!(tensor.to_f32().ok(), expected.to_f32().ok(), "{tensor:?}");
        assert_eq!(tensor.to_integers().ok(), expected.to_integers().ok(), "{tensor:?}");
    }
}

#[test]
fn pth_views_hold_what_torch_lays_out() {
    for name in ["state-2.pth", "state-4.pth"] {
        let folder = folder_of(&[(name, &fixture_bytes(name)), ("extra.safetensors", b"")]);
        let file = Checkpoint::open(folder.path()).unwrap();
        assert_eq!((file.container(), file.config()), (Container::Pth, &json!({})));
        assert_same_tensors(&file, &open("state.safetensors"));
        assert_eq!(
            matrix(&file, "transposed").to_f32(),
            matrix(&file, "whole").transposed().to_f32()
        );
        assert_eq!(file.tensor("ids").unwrap().to_integers().unwrap(), [-1, 1 << 40]);
        assert_refused(file.tensor("double").unwrap().to_f32(), &[name, "DoubleStorage"]);
    }
}

#[test]
#[ignore = "needs the reference checkpoints"]
fn the_reference_pth_equals_its_safetensors() {
    let folder = outside("PLAIT_REFERENCE").join("checkpoints/rwkv_x");
    let open = |name| Checkpoint::open(&folder.join(name)).unwrap();
    assert_same_tensors(&open("model.pth"), &open("model.safetensors"));
    assert_eq!(open("model.pth").config()["model_type"], "rwkv_x");
}
