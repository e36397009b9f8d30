"""Writes the tiny random models under fixtures/, with the logits that upstream code gives them.

python tools/make_fixtures.py --llama-cpp DIR [FAMILY...]
"""

import argparse
import copy
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import transformers
from safetensors.torch import load, save_file

from fixture_configs import CONFIGS, FP8, FP8_MATRICES, SPECIALS, VOCABULARY, WITH_GGUF
from fixture_rwkv import SPARSE, save_rwkv
from release_forms import packed

FIXTURES = Path(__file__).parent.parent / "fixtures"
TEMPLATE = """\
{%- for message in messages -%}
{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<|im_start|>assistant\\n' }}{%- endif -%}"""


def save_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=1) + "\n")


def save_tokenizer(folder: Path) -> None:
    """Trains a byte-level BPE on one sentence, which is enough for a few merges."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIALS,
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    sentence = "the user and the assistant plait three strands in the rain, and then another"
    tokenizer.train_from_iterator([sentence], trainer)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = dict(zip(["pad_token", "bos_token", "eos_token"], SPECIALS, strict=True))
    settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    save_json(folder / "tokenizer_config.json", settings)


def noise(name: str, shape: torch.Size) -> torch.Tensor:
    """Values that keep activations near one, and that differ enough for a mix-up to show."""
    if name.endswith("A_log"):
        return torch.randn(shape) - 2.5
    if name.endswith(("bias", "base", "sinks")):
        return 0.4 * torch.randn(shape)
    if len(shape) > 1:
        return torch.randn(shape) / shape[-1] ** 0.5
    gains = 0.4 + 0.8 * torch.rand(shape)
    # With a tied head, positive final gains would make every token predict itself.
    return 2 * torch.randn(shape) if name == "model.norm.weight" else gains


def deepseek_name(name: str) -> str:
    """Restores the few names that transformers saves differently from DeepSeek."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")


def save_transformers(folder: Path, config: dict[str, Any], tokens: torch.Tensor) -> torch.Tensor:
    auto = transformers.AutoModelForCausalLM
    model = auto.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(noise(name, tensor.shape))
        else:
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
    config = {"architectures": [type(model).__name__]} | config
    fp8 = FP8_MATRICES.get(config["model_type"])
    with tempfile.TemporaryDirectory() as scratch:
        # Saving gives the tensors their published names. Upstream gets the rounded weights.
        model.bfloat16().save_pretrained(scratch)
        plain = Path(scratch, "model.safetensors")
        weights = load(plain.read_bytes())
        if config["model_type"] == "deepseek_v4":
            weights = {deepseek_name(name): tensor for name, tensor in weights.items()}
        stored, rounded = packed(weights, fp8)
        save_file(rounded, plain)
        save_json(plain.with_name("config.json"), config)
        eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
        logits = auto.from_pretrained(scratch, dtype=torch.float32, **eager)(tokens[None]).logits
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_json(folder / "config.json", (config | FP8) if fp8 else config)
    return torch.as_tensor(logits[0])


def save_gguf(folder: Path, llama_cpp: Path, *options: str) -> None:
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    output = ["--outtype", "bf16", "--outfile", f"{folder}.gguf"]
    # The converter recognises only published tokenizers.
    with (
        mock.patch("conversion.base.TextModel.get_vocab_base_pre", return_value="gpt-2"),
        mock.patch("sys.argv", ["convert", str(folder), *output, *options]),
    ):
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="its source folder")
    parser.add_argument("families", nargs="*", default=[*CONFIGS, "rwkv7", "rwkv_x"])
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    for family in args.families:
        torch.manual_seed(7)
        folder = FIXTURES / family
        folder.mkdir(parents=True, exist_ok=True)
        save_tokenizer(folder)
        # Enough to fill a page of a log, or one of DeepSeek's longest runs.
        length = 132 if family == "deepseek_v4" else 72
        tokens = torch.randint(len(SPECIALS), VOCABULARY, (length,))
        if family in CONFIGS:
            logits = save_transformers(folder, CONFIGS[family], tokens)
        else:
            logits = save_rwkv(folder, family == "rwkv_x", tokens)
        if family == "rwkv_x":
            save_json(folder / "config.json", {"model_type": family} | SPARSE)
        save_file({"tokens": tokens.int(), "logits": logits}, folder / "expected.safetensors")
        if family in WITH_GGUF:
            save_gguf(folder, args.llama_cpp, *WITH_GGUF[family])


if __name__ == "__main__":
    main()
