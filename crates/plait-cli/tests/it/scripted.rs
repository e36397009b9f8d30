//! Models whose replies are known, because each token alone decides the next.

use plait_engine::Model;
use safetensors::Dtype;
use serde_json::json;

use crate::{Desk, fixtures};

const WIDTH: usize = 288;
const HEAD: usize = 32;

impl Desk {
    /// Writes a model in which each of the tokens of `script` is followed by the next.
    pub fn write_scripted(&self, name: &str, script: &str) {
        let model = Model::open(fixtures().join("llama")).unwrap();
        let vocabulary = model.vocabulary();
        let tokens = model.tokenizer().unwrap().encode_raw(script).unwrap();
        let (mut embedding, mut head) =
            (vec![0.0; vocabulary * WIDTH], vec![0.0; vocabulary * WIDTH]);
        (0..vocabulary).for_each(|token| embedding[token * WIDTH + token] = 1.0);
        tokens.windows(2).for_each(|pair| head[pair[1] as usize * WIDTH + pair[0] as usize] = 4.0);
        self.write_llama(name, &embedding, &head);
    }

    /// Writes a model whose logits are NaN.
    pub fn write_damaged(&self, name: &str) {
        let vocabulary = Model::open(fixtures().join("llama")).unwrap().vocabulary();
        self.write_llama(name, &vec![1.0; vocabulary * WIDTH], &vec![f32::NAN; vocabulary * WIDTH]);
    }

    /// Its one layer adds nothing.
    fn write_llama(&self, name: &str, embedding: &[f32], head: &[f32]) {
        let settings = json!({
            "hidden_size": WIDTH, "intermediate_size": HEAD, "head_dim": HEAD,
            "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1,
            "tie_word_embeddings": false, "attention_bias": false, "mlp_bias": false,
            "max_position_embeddings": 1 << 20,
        });
        self.copy_model("llama", name, settings);
        let (zeros, ones) = (&[0.0; WIDTH * HEAD][..], &[1.0; WIDTH][..]);
        let table = &[embedding.len() / WIDTH, WIDTH][..];
        let (inward, outward, gains) = (&[HEAD, WIDTH][..], &[WIDTH, HEAD][..], &[WIDTH][..]);
        let tensors = [
            ("model.embed_tokens.weight", table, embedding),
            ("lm_head.weight", table, head),
            ("model.norm.weight", gains, ones),
            ("model.layers.0.input_layernorm.weight", gains, ones),
            ("model.layers.0.post_attention_layernorm.weight", gains, ones),
            ("model.layers.0.self_attn.q_proj.weight", inward, zeros),
            ("model.layers.0.self_attn.k_proj.weight", inward, zeros),
            ("model.layers.0.self_attn.v_proj.weight", inward, zeros),
            ("model.layers.0.self_attn.o_proj.weight", outward, zeros),
            ("model.layers.0.mlp.gate_proj.weight", inward, zeros),
            ("model.layers.0.mlp.up_proj.weight", inward, zeros),
            ("model.layers.0.mlp.down_proj.weight", outward, zeros),
        ];
        let tensors = tensors
            .map(|(name, shape, values)| (name, Dtype::F32, shape, bytemuck::cast_slice(values)));
        self.write_tensors(&format!("{name}/model.safetensors"), &tensors);
    }
}
