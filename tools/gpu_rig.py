"""What the checks and the timings of check_gpu.py work with."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import gpu_models


class Row(NamedTuple):
    """A line of the table. `passed` is None where there is no target."""

    what: str
    found: str
    target: str = ""
    passed: bool | None = None
    peer: str = ""


def run(*command: object, env: dict[str, str] | None = None, check: bool = True) -> Any:
    words = [str(word) for word in command]
    result = subprocess.run(
        words,
        input="",
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | (env or {}),
        check=False,
    )
    if check and result.returncode != 0:
        raise SystemExit(f"{' '.join(words)}: {result.stderr[-2000:]}")
    return result


class Rig:
    """A binary, a device, and model files that are written in the background."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.device = ["--device", args.device]
        self.writers = ThreadPoolExecutor(os.cpu_count())
        self.files: dict[str, Future[Path]] = {}

    def needed(self, option: str) -> Any:
        value = getattr(self.args, option)
        if value is None:
            raise SystemExit(f"this needs --{option.replace('_', '-')}")
        return value

    def order(self, name: str) -> Future[Path]:
        """Starts on one of make_gguf.py's or gpu_models.py's files."""
        if name not in self.files:
            self.files[name] = self.writers.submit(self.write, name)
        return self.files[name]

    def model(self, name: str) -> Path:
        return self.order(name).result()

    def write(self, name: str) -> Path:
        script, is_ours = self.needed("make_gguf"), name in gpu_models.KINDS
        width = min(self.args.width, 1024) if name == "experts" else self.args.width
        path: Path = self.args.scratch / (f"{name}-{width}.gguf" if is_ours else f"{name}.gguf")
        if not path.exists():
            partial = path.with_suffix(".partial")
            how = (
                [gpu_models.__file__, script, name, width] if is_ours else [script, name, "q4_k_m"]
            )
            run(sys.executable, *how, partial)
            partial.rename(path)
        return path

    def plait(self, *words: object) -> Any:
        return run(self.args.plait, *words, *self.device)

    def bench(self, model: Path, cases: Iterable[str], *flags: object) -> Any:
        cases = [f"--case={case}" for case in cases]
        return json.loads(self.plait("bench", model, *cases, *flags, "--json").stdout)

    def together(self, work: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        """Runs several processes at once, since they spend most of their time compiling kernels."""
        with ThreadPoolExecutor(self.args.jobs) as pool:
            return list(pool.map(work, items))
