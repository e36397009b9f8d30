"""Times plait, llama.cpp and ik_llama.cpp in turn on the same files, and prints a Markdown table.

Run it on an otherwise idle machine. It builds nothing: give it the programs' paths.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

# Each part, the measure of plait's that bounds it, and the ceiling of that measure.
PARTS = {"prefill": ("prefill_gops", "int8_gops"), "decode": ("decode_gbps", "read_gbps")}
HEADINGS = ["Model", "Part", "plait", "llama.cpp", "Ratio", "ik_llama.cpp", "Ratio", "Of ceiling"]
HEADINGS += ["Peak / file, MiB", "Load, s"]

Speeds = dict[str, float]


def run(threads: int, *command: object) -> Any:
    """The JSON that a command prints."""
    # A path prints without its `./`, and would then be looked for on PATH.
    words = [str(word.absolute() if isinstance(word, Path) else word) for word in command]
    print(" ".join(words), file=sys.stderr, flush=True)
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    result = subprocess.run(words, capture_output=True, text=True, env=environment, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{words[0]} failed:\n{result.stderr[-2000:]}")
    # ik_llama.cpp writes remarks, which start with `=`, among its results.
    return json.loads("".join(line for line in result.stdout.splitlines() if line[:1] != "="))


def peer(args: argparse.Namespace, program: Path, model: Path, *options: object) -> Speeds:
    common = ["-m", model, "-t", args.threads, "-r", args.repetitions, "-fa", 1, "-o", "json"]
    tests = run(args.threads, program, *common, *options)
    return {"decode" if test["n_gen"] else "prefill": test["avg_ts"] for test in tests}


def ik_llama_cpp(args: argparse.Namespace, model: Path) -> Speeds:
    """The better of its speeds with and without repacking. It cannot time prefill at a depth."""
    sizes = ["-p", args.prompt, "-n", args.generate]
    if args.depth:
        if not args.generate:
            return {}
        sizes = ["-p", 0, "-n", 0, "-gp", f"{args.depth},{args.generate}"]
    plain, repacked = (peer(args, args.ik_bench, model, *sizes, "-rtr", mode) for mode in (0, 1))
    return {part: max(plain[part], repacked[part]) for part in plain}


def ceilings(args: argparse.Namespace) -> Any:
    return run(args.threads, args.ceilings) if args.ceilings else None


def rows(args: argparse.Namespace, model: Path) -> list[list[str]]:
    names = ["prompt", "generate", "depth", "repetitions", "threads"]
    flags = [f"--{name}={getattr(args, name)}" for name in names]
    # On a shared machine the ceilings drift, so they are the mean of just before and just after.
    before = ceilings(args)
    ours = run(args.threads, args.plait, "bench", model, "--device", "cpu", "--json", *flags)
    after = ceilings(args)
    size = model.stat().st_size
    memory = f"{ours['peak_memory_bytes'] / 2**20:.0f} / {size / 2**20:.0f}"
    sizes = ["-p", args.prompt, "-n", args.generate, "-d", args.depth]
    peers = [
        peer(args, args.llama_bench, model, *sizes),
        ik_llama_cpp(args, model) if args.ik_bench else {},
    ]
    table = []
    for part, (measure, ceiling) in PARTS.items():
        if (speed := ours[f"{part}_tps"]) is None:
            continue
        row = [model.stem, part, f"{speed:.1f}"]
        for theirs in (speeds.get(part) for speeds in peers):
            row += [f"{theirs:.1f}", f"{speed / theirs:.2f}x"] if theirs else ["", ""]
        share = f"{2 * ours[measure] / (before[ceiling] + after[ceiling]):.0%}" if before else ""
        table.append([*row, share, memory, f"{ours['load_seconds']:.1f}"])
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="GGUF")
    parser.add_argument("--plait", type=Path, required=True)
    parser.add_argument("--llama-bench", type=Path, required=True)
    parser.add_argument("--ik-bench", type=Path, help="ik_llama.cpp's llama-bench")
    parser.add_argument(
        "--ceilings", type=Path, help="a program that prints int8_gops and read_gbps as JSON"
    )
    defaults = {"threads": 2, "prompt": 512, "generate": 128, "depth": 0, "repetitions": 3}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()

    print(
        f"Tokens a second on {args.threads} threads, for {args.prompt} tokens of prefill and "
        f"{args.generate} of decode at depth {args.depth}."
    )
    print(f"\n| {' | '.join(HEADINGS)} |\n| --- | --- |{' ---: |' * (len(HEADINGS) - 2)}")
    for model in args.models:
        for row in rows(args, model):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
