"""Checks a plait binary against upstream's logits, and on the CPU against itself across steps."""

import tempfile
from pathlib import Path

import numpy as np

from capturing import TOLERANCE, capture, recorded, upstream_error
from reference_models import models, parser

# Tokens per step, and threads.
SCHEDULES = [(512, 2), (1, 1), (13, 3), (70, 1)]


def check(plait: Path, model: Path) -> bool:
    schedules = [
        ["--device", "cpu", "--chunk", str(chunk), "--threads", str(count)]
        for chunk, count in SCHEDULES
    ]
    exact = [capture(plait, model, recorded(model), [*flags, "--exact"]) for flags in schedules]
    fast = [capture(plait, model, recorded(model), flags) for flags in schedules]
    error = upstream_error(model, exact[0])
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
