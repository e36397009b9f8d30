"""What the scripts that compare logits share."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

# The most that an exact logit of a reference checkpoint may differ from upstream's.
TOLERANCE = 1e-3

Logits = NDArray[np.float32]


def capture(plait: Path, model: Path, source: Path, options: list[str]) -> Logits:
    """The logits for the tokens of a safetensors file, or for a text file."""
    kind = "--tokens" if source.suffix == ".safetensors" else "--text"
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "logits.safetensors")
        command = [plait, "capture", model, kind, source, "--logits", "--out", out, *options]
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            raise SystemExit(f"{model.name} {' '.join(options)}: {result.stderr}")
        return np.array(load_file(out)["logits"], dtype=np.float32)


def recorded(model: Path) -> Path:
    """The file with upstream's tokens and logits for a reference checkpoint."""
    return model.with_suffix("") / "expected.safetensors"


def upstream_error(model: Path, logits: Logits) -> float:
    return float(np.abs(logits - load_file(recorded(model))["logits"]).max())


def divergence(exact: Logits, other: Logits) -> float:
    """The mean KL divergence from the exact distribution, in nats."""

    def log_probabilities(logits: Logits) -> NDArray[np.float64]:
        shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))

    theirs, ours = log_probabilities(exact), log_probabilities(other)
    return float((np.exp(theirs) * (theirs - ours)).sum(axis=1).mean())
