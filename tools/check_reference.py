"""Checks a plait binary against upstream's logits, and against itself across chunks and threads."""

import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

from reference_models import models, parser

TOLERANCE = 1e-3
# Tokens per step, and threads.
SCHEDULES = [(512, 2), (1, 1), (13, 3), (70, 1)]


def capture(plait: Path, model: Path, tokens: Path, options: list[str]) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "logits.safetensors")
        command = [plait, "capture", model, "--tokens", tokens, "--logits", "--out", out, *options]
        result = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, check=False
        )
        if result.returncode != 0:
            raise SystemExit(f"{model.name} {' '.join(options)}: {result.stderr}")
        return np.array(load_file(out)["logits"], dtype=np.float32)


def check(plait: Path, model: Path) -> bool:
    recorded = model.with_suffix("") / "expected.safetensors"
    schedules = [["--chunk", str(chunk), "--threads", str(count)] for chunk, count in SCHEDULES]
    exact = [capture(plait, model, recorded, [*options, "--exact"]) for options in schedules]
    fast = [capture(plait, model, recorded, options) for options in schedules]
    error = float(np.abs(exact[0] - load_file(recorded)["logits"]).max())
    checks = {
        "differs from upstream": error < TOLERANCE,
        "depends on chunks or threads with --exact": len({run.tobytes() for run in exact}) == 1,
        "depends on chunks or threads by default": len({run.tobytes() for run in fast}) == 1,
        "is not finite by default": bool(np.isfinite(fast[0]).all()),
    }
    problems = [problem for problem, passed in checks.items() if not passed]
    print(f"{model.name:28} {error:.1e}  {'; '.join(problems) or 'ok'}", flush=True)
    return not problems


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--plait", type=Path, required=True, help="the binary")
    options.add_argument("--keep", type=Path, help="a folder that keeps the models between runs")
    args = options.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        passed = [check(args.plait, model) for model in models(args, args.keep or Path(scratch))]
    if not all(passed):
        raise SystemExit(f"{passed.count(False)} of {len(passed)} models failed")


if __name__ == "__main__":
    main()
