"""Times decoding with and without speculation, and prints a Markdown table.

Every run is a fresh `plait run` process with default settings. The two modes alternate, since
machines are noisy, and must write the same text. The code comes from Python's standard library.
Options after `--` go to the runs that speculate.
"""

import argparse
import ast
import re
import statistics
import subprocess
import sysconfig
import textwrap
from pathlib import Path

STATISTICS = re.compile(r"(\d+) generated at ([\d.]+)/s(?:, (\d+) drafted, (\d+) accepted)?")
HEADINGS = ["Task", "Tokens", "Drafted", "Accepted", "Off", "Auto", "Ratio", "Range"]
REPEAT = "Repeat this code exactly."


def about(module: str, function: str, request: str) -> str:
    source = Path(sysconfig.get_path("stdlib"), f"{module}.py").read_text()
    functions = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef))
    node = next(node for node in functions if node.name == function)
    code = textwrap.dedent(ast.get_source_segment(source, node, padded=True) or "")
    return f"```python\n{code}\n```\n\n{request}"


def rename(old: str, new: str) -> str:
    return f"Rewrite this code with the variable `{old}` renamed to `{new}`."


TASKS = {
    "repeat relpath": about("posixpath", "relpath", REPEAT),
    "repeat siftup": about("heapq", "_siftup_max", REPEAT),
    "edit commonpath": about("posixpath", "commonpath", rename("paths", "names")),
    "edit itermonthdays3": about("calendar", "itermonthdays3", rename("month", "mon")),
    "prose story": "Write a short story about a lighthouse keeper who finds a letter.",
    "prose essay": "Explain to a curious child why the seasons change.",
}


def run(command: list[str]) -> tuple[str, list[float]]:
    """The reply, and its tokens, speed, drafted tokens and accepted ones."""
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    found = STATISTICS.search(result.stderr)
    if result.returncode != 0 or not found:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout, [float(number) for number in found.groups("0")]


def row(args: argparse.Namespace, task: str) -> list[str]:
    command = [str(args.plait), "run", args.model, TASKS[task], f"--max-tokens={args.max_tokens}"]
    modes = {"off": ["--speculate=off"], "auto": args.options}
    runs: dict[str, list[list[float]]] = {mode: [] for mode in modes}
    replies = set()
    for repetition in range(args.repetitions):
        for mode in sorted(modes, reverse=repetition % 2 == 1):
            reply, numbers = run(command + modes[mode])
            replies.add(reply)
            runs[mode].append(numbers)
    if len(replies) > 1:
        raise SystemExit(f"the replies to {task!r} differ")
    if args.show:
        print(*replies)
    off, auto = ([statistics.median(x) for x in zip(*runs[mode], strict=True)] for mode in modes)
    ratios = [fast[1] / slow[1] for slow, fast in zip(*runs.values(), strict=True)]
    counts = [f"{count:.0f}" for count in (auto[0], auto[2], auto[3])]
    speeds = [f"{off[1]:.1f}", f"{auto[1]:.1f}", f"{statistics.median(ratios):.2f}"]
    return [task, *counts, *speeds, f"{min(ratios):.2f} to {max(ratios):.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plait", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--repetitions", type=int, default=5, help="pairs of runs for each task")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--tasks", default="", help="only those whose names contain this")
    parser.add_argument("--show", action="store_true", help="also print the replies")
    parser.add_argument("options", nargs="*")
    args = parser.parse_args()
    for cells in [HEADINGS, ["---"] * len(HEADINGS)]:
        print("|", " | ".join(cells), "|")
    for task in TASKS:
        if args.tasks in task:
            print("|", " | ".join(row(args, task)), "|", flush=True)


if __name__ == "__main__":
    main()
