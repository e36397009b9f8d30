"""Fills a folder with the reference checkpoints, variations of them, and their GGUF conversions.

Each model is NAME or NAME.gguf, and NAME/expected.safetensors holds upstream's logits for both.
Models that are already there are kept.
"""

import argparse
import importlib
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

# The converter's options, where it needs any. It has no RWKV-X.
CONVERTER_OPTIONS = dict.fromkeys(["qwen3_5", "qwen3_5_moe", "glm_moe_dsa"], ("--no-mtp",))
WITHOUT_GGUF = {"rwkv7", "rwkv_x", "deepseek_v4"}


def run_script(script: Path, *arguments: object) -> None:
    sys.argv = [str(word) for word in (script, *arguments)]
    runpy.run_path(str(script), run_name="__main__")


def forked(job: Callable[[], None]) -> None:
    """Runs a job in a child that inherits our imports, and shows its output only if it fails."""
    with tempfile.TemporaryFile("w+") as log:

        def quietly() -> None:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            job()

        child = multiprocessing.get_context("fork").Process(target=quietly)
        child.start()
        child.join()
        if child.exitcode != 0:
            log.seek(0)
            raise SystemExit(log.read())


def prepare(args: argparse.Namespace, family: str, seed: int | None, folder: Path) -> list[Path]:
    """The stored checkpoint, or a variation if there is a seed, and its GGUF file."""
    gguf = folder.with_suffix(".gguf")

    def generate() -> None:
        run_script(args.reference / "make_checkpoint.py", family, folder, "--seed", seed, "--vary")

    def convert() -> None:
        options = ["--outtype", "f32", "--outfile", gguf, *CONVERTER_OPTIONS.get(family, ())]
        run_script(args.reference / "to_gguf.py", args.llama_cpp, folder, *options)

    if not (folder / "expected.safetensors").exists():
        if seed is None:
            shutil.copytree(args.reference / "checkpoints" / family, folder)
        else:
            forked(generate)
    if family in WITHOUT_GGUF:
        return [folder]
    if not gguf.exists():
        forked(convert)
    return [folder, gguf]


def models(args: argparse.Namespace, out: Path) -> Iterator[Path]:
    # Importing torch and transformers takes longer than making a model, so it happens once.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(args.reference))
    importlib.import_module("make_checkpoint")
    importlib.import_module("transformers.modeling_utils")
    stored = sorted(path.name for path in (args.reference / "checkpoints").iterdir())
    for family in args.families or stored:
        yield from prepare(args, family, None, out / family)
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            yield from prepare(args, family, seed, out / f"{family}-seed{seed}")


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--reference", type=Path, required=True, help="the reference folder")
    options.add_argument("--llama-cpp", type=Path, required=True, help="its source folder")
    options.add_argument("--seeds", type=int, default=1, help="variations of each family")
    options.add_argument("--first-seed", type=int, default=2)
    options.add_argument("--families", nargs="+", help="default: all")
    return options


def main() -> None:
    options = parser(__doc__)
    options.add_argument("out", type=Path)
    args = options.parse_args()
    for model in models(args, args.out):
        print(model, flush=True)


if __name__ == "__main__":
    main()
