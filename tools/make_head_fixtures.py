"""Writes tiny models with multi-token heads, and the logits that upstream's heads give.

python tools/make_head_fixtures.py --llama-cpp DIR [FAMILY...]

DIR is llama.cpp's source, built in DIR/build with shared libraries and llama-quantize. It runs
every head but Gemma's assistant, which transformers runs.
"""

import argparse
import copy
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load, save_file

from fixture_configs import CONFIGS, SPECIALS, VOCABULARY
from make_fixtures import deepseek_name, noise, save_json, save_tokenizer
from release_forms import Weights, packed

HEADS = Path(__file__).parent.parent / "crates/plait-models/tests/heads"
# Longer than the sliding windows, and shorter than GLM's selection, which llama.cpp's head lacks.
PROMPT, GUESSES = 21, 4
TWO_LAYERS = {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
QWEN = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
CHANGES: dict[str, dict[str, Any]] = {
    "qwen3_5": QWEN | {"mtp_num_hidden_layers": 1, "tie_word_embeddings": True},
    "qwen3_5_moe": QWEN | {"mtp_num_hidden_layers": 1},
    "glm_moe_dsa": TWO_LAYERS
    | {"indexer_types": ["full"] * 2, "index_topk": 32, "index_n_heads": 2, "index_head_dim": 64},
    "deepseek_v4": TWO_LAYERS
    | {"index_n_heads": 2, "index_head_dim": 64}
    | {"compress_ratios": [4, 128, 0], "norm_topk_prob": True, "scoring_func": "sqrtsoftplus"},
    "gemma4_e": {},
}
ASSISTANT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "use_double_wide_mlp": False,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
    "final_logit_softcapping": None,
}
# The converter knows only published tokenizers.
CONVERT = """
import runpy, sys
source = sys.argv.pop(1)
sys.path[:0] = [source, source + "/gguf-py"]
from conversion.base import TextModel
prepare = TextModel.prepare_metadata
def plainly(model, vocab_only):
    model.get_vocab_base_pre = lambda tokenizer: "gpt-2"
    model.set_vocab = model._set_vocab_gpt2
    prepare(model, vocab_only)
TextModel.prepare_metadata = plainly
runpy.run_path(source + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def random_weights(config: dict[str, Any]) -> tuple[dict[str, Any], Weights]:
    """A model's settings, and its tensors under their published names."""
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = transformers.AutoModelForCausalLM.from_config(settings)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(noise(name, tensor.shape))
        else:
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
    with tempfile.TemporaryDirectory() as scratch:
        model.bfloat16().save_pretrained(scratch)
        weights = load(Path(scratch, "model.safetensors").read_bytes())
    return {"architectures": [type(model).__name__]} | config, weights


def redrawn(weights: Weights, pattern: str, replacement: str) -> Weights:
    """New tensors in the shapes of those whose names match."""
    names = [name for name in sorted(weights) if re.match(pattern, name)]
    return {re.sub(pattern, replacement, n): noise(n, weights[n].shape).bfloat16() for n in names}


def eight_bit(rows: int, columns: int) -> torch.Tensor:
    """A matrix that Q8_0 holds exactly, since the converter rounds DeepSeek's to that."""
    codes = torch.randint(-127, 128, (rows, columns))
    codes[:, ::32] = 127
    return (codes / 512).bfloat16()


def head_weights(family: str, weights: Weights, width: int) -> Weights:
    """The last layer drawn again, and what joins it to the model."""
    if family == "deepseek_v4":
        stem, norms = "mtp.0.", ["enorm", "hnorm", "norm"]
        head = redrawn(weights, r"layers\.1\.(?!attn\.compressor)|(?=hc_head)", stem)
        head |= {f"{stem}{name}_proj.weight": eight_bit(width, width) for name in "eh"}
    elif family == "glm_moe_dsa":
        stem, norms = "model.layers.2.", ["enorm", "hnorm", "shared_head.norm"]
        head = redrawn(weights, r"model\.layers\.1\.", stem)
        head[f"{stem}eh_proj.weight"] = eight_bit(width, 2 * width)
    else:
        stem, norms = "mtp.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
        head = redrawn(weights, r"model\.(language_model\.)?layers\.1\.", "mtp.layers.0.")
        head["mtp.fc.weight"] = eight_bit(width, 2 * width)
    gains = {f"{stem}{name}.weight": noise(name, torch.Size([width])).bfloat16() for name in norms}
    return head | gains


def save(folder: Path, config: dict[str, Any], weights: Weights) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_tokenizer(folder)
    save_json(folder / "config.json", config)
    save_file(packed(weights)[0], folder / "model.safetensors", {"format": "pt"})


def convert(llama_cpp: Path, folder: Path, output: Path, *options: str) -> Path:
    command = [sys.executable, "-c", CONVERT, str(llama_cpp), str(folder), *options]
    subprocess.run([*command, "--outtype", "bf16", "--outfile", str(output)], check=True)
    return output


def save_family(family: str, llama_cpp: Path) -> tuple[Path, Path]:
    """Writes FAMILY, FAMILY.gguf and any head that comes apart. Returns the two GGUF files."""
    folder, apart = HEADS / family, HEADS / f"{family}-head"
    config, weights = random_weights(CONFIGS[family] | CHANGES[family])
    width = config["hidden_size"]
    if family == "deepseek_v4":
        weights = {deepseek_name(name): tensor for name, tensor in weights.items()}
    if family != "gemma4_e":
        weights |= head_weights(family, weights, width)
    save(folder, config, weights)
    model = head = convert(llama_cpp, folder, folder.with_suffix(".gguf"))
    if family == "deepseek_v4":
        head = convert(llama_cpp, folder, apart.with_suffix(".gguf"), "--mtp")
    elif family == "gemma4_e":
        assistant = {"model_type": "gemma4_assistant", "backbone_hidden_size": width}
        save(apart, *random_weights(assistant | {"text_config": CONFIGS[family] | ASSISTANT}))
        head = convert(llama_cpp, apart, apart.with_suffix(".gguf"))
    return model, head


def head_logits(llama_cpp: Path, files: tuple[Path, Path], tokens: torch.Tensor) -> torch.Tensor:
    """Runs on copies in F32, since llama.cpp rounds activations to suit any other weights."""
    binaries = llama_cpp.resolve() / "build/bin"
    includes = [f"-I{llama_cpp / folder}" for folder in ["include", "src", "ggml/include"]]
    linking = [f"-L{binaries}", f"-Wl,-rpath,{binaries}", "-lllama"]
    with tempfile.TemporaryDirectory() as scratch:
        program, *copies = (f"{scratch}/{name}" for name in ["run", "model.gguf", "head.gguf"])
        source = str(Path(__file__).with_name("head_logits.cpp"))
        subprocess.run(["c++", source, *includes, *linking, "-o", program], check=True)
        for file, widened in zip(files, copies, strict=True):
            widen = [f"{binaries}/llama-quantize", "--allow-requantize", str(file), widened, "F32"]
            subprocess.run(widen, check=True)
        output = subprocess.check_output(
            [program, *copies, str(PROMPT), *map(str, tokens.tolist())]
        )
    return torch.frombuffer(bytearray(output), dtype=torch.float32).view(GUESSES, VOCABULARY)


def assistant_logits(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    """The assistant's window is the model's, of which the guessed-from token takes one place."""
    auto = transformers.AutoModelForCausalLM
    model, assistant = (
        auto.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
        for path in [str(folder), f"{folder}-head"]
    )
    wanted = {"output_hidden_states": True, "return_shared_kv_states": True}
    read = model(tokens[None, :PROMPT], use_cache=False, **wanted)
    caches, seen = dict(read.shared_kv_states), model.config.sliding_window - 1
    caches["sliding_attention"] = [part[:, :, -seen:] for part in caches["sliding_attention"]]
    hidden, rows = read.hidden_states[-1][:, -1:], []
    for token in tokens[PROMPT:]:
        both = torch.cat([model.get_input_embeddings()(token.view(1, 1)), hidden], -1)
        position = torch.tensor([[PROMPT]])
        guess = assistant(inputs_embeds=both, position_ids=position, shared_kv_states=caches)
        hidden = guess.last_hidden_state
        rows.append(guess.logits[0, 0])
    return torch.stack(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source folder")
    parser.add_argument("families", nargs="*", default=[*CHANGES])
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for family in args.families:
        torch.manual_seed(7)
        tokens = torch.randint(len(SPECIALS), VOCABULARY, (PROMPT + GUESSES,))
        files = save_family(family, args.llama_cpp)
        if family == "gemma4_e":
            logits = assistant_logits(HEADS / family, tokens)
        else:
            logits = head_logits(args.llama_cpp, files, tokens)
        expected = {"tokens": tokens.int(), "logits": logits}
        save_file(expected, HEADS / family / "expected.safetensors")


if __name__ == "__main__":
    main()
