"""Fills a folder with the reference checkpoints, variations of them, and their GGUF conversions.

Each model is NAME or NAME.gguf, and NAME/expected.safetensors holds upstream's logits for both.
Models that are already there are kept.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import runpy
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load, save_file

from release_forms import packed, to_fla

STORED_SEED = 1
# Their checkpoints have only a stand-in for the layer that predicts further tokens.
WITH_MTP = {"qwen3_5", "qwen3_5_moe", "glm_moe_dsa"}


def run_script(script: Path, *arguments: object) -> None:
    sys.argv = [str(word) for word in (script, *arguments)]
    runpy.run_path(str(script), run_name="__main__")


def forked(job: Callable[[], object]) -> None:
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


def generate(reference: Path, family: str, seed: int, folder: Path) -> None:
    varied = [] if seed == STORED_SEED else ["--vary"]
    run_script(reference / "make_checkpoint.py", family, folder, "--seed", seed, *varied)


def generate_fp4(reference: Path, seed: int, folder: Path) -> None:
    """DeepSeek V4 with experts that FP4 holds exactly, so that upstream's logits still apply."""
    draw = importlib.import_module("weights").random_weights
    with mock.patch("weights.random_weights", lambda config: packed(draw(config))[1]):
        generate(reference, "deepseek_v4", seed, folder)
    path = folder / "model.safetensors"
    save_file(packed(load(path.read_bytes()))[0], path)


def port_to_fla(original: Path, folder: Path) -> None:
    config, weights = to_fla(torch.load(original / "model.pth"))
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.pth"))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")


def made(path: Path, job: Callable[[], object]) -> Path:
    """Runs the job that makes a model, unless the model is there."""
    if not (path.is_file() or (path / "expected.safetensors").exists()):
        forked(job)
    return path


def forms(args: argparse.Namespace, family: str, seed: int, out: Path) -> Iterator[Path]:
    """One checkpoint, then the form of it that the converter reads, then its GGUF file."""
    reference = args.reference
    folder = out / (family if seed == STORED_SEED else f"{family}-seed{seed}")
    if seed == STORED_SEED:
        yield made(folder, partial(shutil.copytree, reference / "checkpoints" / family, folder))
    else:
        yield made(folder, partial(generate, reference, family, seed, folder))
    # The converter has no RWKV-X, and each DeepSeek V4 takes most of a minute to make.
    if family == "rwkv_x" or (family == "deepseek_v4" and seed != STORED_SEED):
        return
    if family == "rwkv7":
        original, folder = folder, Path(f"{folder}-fla")
        yield made(folder, partial(port_to_fla, original, folder))
    if family == "deepseek_v4":
        folder = Path(f"{folder}-fp4")
        yield made(folder, partial(generate_fp4, reference, seed, folder))
    gguf = folder.with_suffix(".gguf")
    options = ["--outtype", "f32", "--outfile", gguf, *(["--no-mtp"] if family in WITH_MTP else [])]
    yield made(
        gguf, partial(run_script, reference / "to_gguf.py", args.llama_cpp, folder, *options)
    )


def models(args: argparse.Namespace, out: Path) -> Iterator[Path]:
    # Importing torch and transformers takes longer than making a model, so it happens once.
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(args.reference))
    importlib.import_module("make_checkpoint")
    importlib.import_module("transformers.modeling_utils")
    stored = sorted(path.name for path in (args.reference / "checkpoints").iterdir())
    for family in args.families or stored:
        for seed in [STORED_SEED, *range(args.first_seed, args.first_seed + args.seeds)]:
            yield from forms(args, family, seed, out)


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
