"""Seeded Qwen 3.5 models that are hard on a GPU's arithmetic, written by make_gguf.py."""

import argparse
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

VOCABULARY = 8192
# Real models have a few channels that are far larger than the rest, the same in every layer.
OUTLIER_SHARE, OUTLIER_SIZE = 1 / 512, 20.0
# Makes the next token about as easy to tell as it is in text.
OUTPUT_GAIN = 2.0
BEYOND_HALF_PRECISION = 1e5
KINDS = ["outliers", "large", "experts"]


def gain(kind: str, name: str, width: int) -> Any:
    """The mean of each channel of a norm's gain, or None to leave it."""
    if name == "output_norm.weight":
        return OUTPUT_GAIN
    if kind == "large" and name == "blk.1.post_attention_norm.weight":
        return BEYOND_HALF_PRECISION
    if kind == "outliers" and name.endswith((".attn_norm.weight", ".post_attention_norm.weight")):
        count = max(1, round(width * OUTLIER_SHARE))
        gains = np.ones(width)
        gains[np.random.default_rng(1).choice(width, count, replace=False)] = OUTLIER_SIZE
        return gains
    return None


def write(make_gguf: Path, kind: str, width: int, path: Path) -> None:
    # Its functions see the changes below through their own globals.
    script = runpy.run_path(str(make_gguf))["main"].__globals__
    describe = script["describe"]
    script["describe"] = lambda *sizes: describe(*sizes[:-1], VOCABULARY)
    heads = max(4, width // 256)
    sizes = {"dim": width, "ffn": 3 * width, "heads": heads, "kv": heads // 4, "tied": False}
    sizes |= {"layers": 8 if kind == "outliers" else 4, "v_heads": 32 if width >= 2048 else 16}
    if kind == "experts":
        sizes |= {"ffn": 512, "experts": 32}

    def layout(out: Any) -> Iterator[Any]:
        for tensor in script["qwen35"](out, **sizes):
            if tensor.name in ("token_embd.weight", "output.weight"):
                tensor = tensor._replace(shape=(VOCABULARY, width))
            mean = gain(kind, tensor.name, width)
            yield tensor if mean is None else tensor._replace(mean=mean)

    script["MODELS"][kind] = ("qwen35moe" if kind == "experts" else "qwen35", layout)
    sys.argv = [str(make_gguf), kind, "q4_k_m", str(path)]
    script["main"]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("make_gguf", type=Path)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("width", type=int)
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    write(args.make_gguf, args.kind, args.width, args.path)


if __name__ == "__main__":
    main()
