"""Checks and times plait on a GPU, and prints a Markdown table. Run it from the repository's root.

The checks run side by side while the large model files are written. The timings follow, one at a
time. Speeds are tokens a second.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gpu_checks as checks
import gpu_timings as timings
from gpu_rig import Rig, Row, run

Part = Callable[[Rig], Iterator[Row]]

CHECKS: dict[str, Part] = {
    "families": checks.families,
    "outliers": checks.outliers,
    "large": checks.large,
    "sameness": checks.sameness,
    "placement": checks.placement,
    "real": checks.real,
    "conformance": checks.conformance,
    "sanitizer": checks.sanitizer,
}
TIMINGS: dict[str, Part] = {
    "start": timings.start,
    **{name: partial(timings.speed, name=name) for name in timings.SPEEDS},
    **{name: partial(timings.giant, part=name) for name in timings.GIANTS},
}
GROUPS = {
    "checks": ["families", "outliers", "large", "sameness", "placement", "conformance"],
    "speed": ["start", *timings.SPEEDS],
    "giants": [*timings.GIANTS],
}
FILES = {"start": "qwen3.5-9b", "sameness": "outliers", "placement": "experts"}
FILES |= {name: name for name in ["outliers", "large", *timings.SPEEDS]}


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    groups = "; ".join(f"{group} is {' '.join(parts)}" for group, parts in GROUPS.items())
    names = ", ".join([*CHECKS, *TIMINGS, *GROUPS])
    parser.add_argument("parts", nargs="*", help=f"any of {names}, where {groups}. Default: all")
    parser.add_argument("--plait", type=Path, required=True, help="the binary")
    parser.add_argument("--device", choices=["cuda", "vulkan", "metal"], required=True)
    parser.add_argument("--reference", type=Path, help="the reference folder")
    parser.add_argument("--make-gguf", type=Path, help="the script that writes full-size models")
    parser.add_argument("--conformance", type=Path, help="plait-conformance's test binary")
    parser.add_argument(
        "--sanitized", nargs="+", default=checks.SANITIZED, help="names of its tests"
    )
    parser.add_argument("--real-model", type=Path, help="for real: a Q8_0 file of real weights")
    parser.add_argument("--text", type=Path, help="for real: the text to read")
    parser.add_argument(
        "--scratch", type=Path, help="keeps models (50 GB) and kernels between runs"
    )
    parser.add_argument("--width", type=int, default=4096, help="of the seeded models")
    parser.add_argument("--tokens", type=int, default=256, help="whose logits are compared")
    parser.add_argument(
        "--jobs", type=int, default=6, help="checks, and processes of each, at once"
    )
    parser.add_argument("--stages", action="store_true", help="show where the time goes")
    args = parser.parse_args()
    everything = [
        *GROUPS,
        *["real"] * bool(args.real_model),
        *["sanitizer"] * (args.device == "cuda"),
    ]
    args.parts = [part for name in args.parts or everything for part in GROUPS.get(name, [name])]
    for name in set(args.parts) - {*CHECKS, *TIMINGS}:
        parser.error(f"there is no part {name!r}")
    return args


def report(rig: Rig, name: str) -> list[Row]:
    """Prints a part's rows, at once in case the run is cut short."""
    rows, started = [], time.perf_counter()
    try:
        for row in (CHECKS | TIMINGS)[name](rig):
            rows.append(row)
    except (SystemExit, OSError) as failure:
        rows.append(Row(name, str(failure), passed=False))
    verdicts = {None: "", True: "ok", False: "MISSED" if name in TIMINGS else "FAILED"}
    took = f"{name}, {time.perf_counter() - started:.0f} s"
    for row in rows:
        cells = [row.what, row.found, row.peer, row.target, verdicts[row.passed], took]
        print(" ".join(f"| {' | '.join(cells)} |".split()), flush=True)
        took = ""
    return rows


def main() -> None:
    args = arguments()
    with tempfile.TemporaryDirectory() as scratch:
        args.scratch = (args.scratch or Path(scratch)).absolute()
        args.scratch.mkdir(parents=True, exist_ok=True)
        os.environ["XDG_CACHE_HOME"] = str(args.scratch / "cache")
        rig = Rig(args)
        for name in filter(None, map(FILES.get, args.parts)):
            rig.order(name)
        devices = run(args.plait, "devices")
        print(f"```text\n{devices.stdout}{devices.stderr}```\n")
        print("| Work | plait | llama.cpp | Target | | Part |\n" + "| --- " * 6 + "|", flush=True)
        with ThreadPoolExecutor(args.jobs) as pool:
            results = list(pool.map(partial(report, rig), [n for n in CHECKS if n in args.parts]))
        results += [report(rig, name) for name in TIMINGS if name in args.parts]
        rig.writers.shutdown()
    if failed := sum(row.passed is False for rows in results for row in rows):
        raise SystemExit(f"{failed} rows failed or missed their targets")


if __name__ == "__main__":
    main()
