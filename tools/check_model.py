"""Compares plait's logits with those of transformers, on a model that fits in memory as f32."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

from capturing import capture

TEXT = (
    "A plait is made by crossing three strands in turn, each over the one in the middle. Sailors "
    "made rope that way, bakers shape bread that way, and in 1925 Emil Artin made it algebra."
)
# Real models are deeper than the reference checkpoints, and their logits larger.
TOLERANCE = 1e-2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a safetensors folder")
    parser.add_argument("--plait", type=Path, default=Path("plait"), help="the binary")
    args = parser.parse_args()
    tokens = transformers.AutoTokenizer.from_pretrained(args.model).encode(TEXT)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "tokens.safetensors")
        save_file({"tokens": np.array(tokens, dtype=np.int32)}, path)
        logits = capture(args.plait, args.model, path, ["--exact"])
    upstream = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with torch.no_grad():
        expected = upstream(torch.tensor([tokens])).logits[0].numpy()
    error = np.abs(logits - expected).max()
    print(f"the logits of {len(tokens)} tokens differ by at most {error:.1e}")
    if not error < TOLERANCE:
        raise SystemExit(f"that is more than {TOLERANCE}")


if __name__ == "__main__":
    main()
