"""Checks a plait binary on the real weights of SmolLM2-135M-Instruct.

With --exact, its greedy replies must be those of transformers, and its perplexity llama.cpp's.
By default, on files that llama.cpp has quantized, it must be about as close to the f32 model as
llama.cpp is.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Répondez en français : qu'est-ce qu'une tresse ? 🙂",
]
REPLY_TOKENS = 64
CHUNKS = 16
PERPLEXITY_TOLERANCE = 1e-3
KL_ALLOWANCE = 1.03

Verdict = tuple[bool, str]


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    result = subprocess.run(words, input="", capture_output=True, encoding="utf-8", check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(words)} failed:\n{result.stderr[-2000:]}")
    return result


def check_replies(plait: Path) -> Iterator[Verdict]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for prompt in PROMPTS:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=REPLY_TOKENS)
        theirs = tokenizer.decode(
            tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        greedy = ["--device", "cpu", "--exact", "--temperature", 0, "--max-tokens", REPLY_TOKENS]
        ours = run(plait, "run", MODEL, prompt, *greedy).stdout.removesuffix("\n")
        yield ours == theirs, f"reply: {ours!r}" + ("" if ours == theirs else f", not {theirs!r}")


def convert(llama_cpp: Path, out: Path) -> None:
    cached = transformers.utils.cached_file(MODEL, "config.json")
    converter = llama_cpp / "convert_hf_to_gguf.py"
    run(sys.executable, converter, Path(str(cached)).parent, "--outtype", "f32", "--outfile", out)


def figure(result: subprocess.CompletedProcess[str], label: str) -> float:
    found = re.search(label + r"\s*([\d.]+)", result.stdout + result.stderr)
    if not found:
        raise SystemExit(f"llama-perplexity printed no {label!r}")
    return float(found[1])


def check_quality(plait: Path, llama_cpp: Path, text: Path, scratch: Path) -> Iterator[Verdict]:
    programs, f32 = llama_cpp / "build/bin", scratch / "f32.gguf"
    convert(llama_cpp, f32)
    their_eval = [programs / "llama-perplexity", "-f", text, "-c", 512, "--chunks", CHUNKS]
    their_eval += ["--kl-divergence-base", scratch / "logits"]
    our_eval = [plait, "eval", "--device", "cpu", "--text", text, "--chunks", CHUNKS, "--json"]

    theirs = figure(run(*their_eval, "-m", f32), "Final estimate: PPL =")
    ours = json.loads(run(*our_eval, f32, "--exact").stdout)["perplexity"]
    close = abs(ours / theirs - 1) < PERPLEXITY_TOLERANCE
    yield close, f"f32 perplexity: {ours:.4f}, llama.cpp {theirs:.4f}"

    for name in ["Q8_0", "Q4_0"]:
        file = scratch / f"{name}.gguf"
        run(programs / "llama-quantize", f32, file, name)
        result = run(*their_eval, "-m", file, "--kl-divergence")
        kl, top1 = figure(result, r"Mean\s+KLD:"), figure(result, "Same top p:")
        scores = json.loads(run(*our_eval, file, "--against", f32).stdout)
        yield (
            scores["kl"] <= KL_ALLOWANCE * kl,
            f"{name} KL: {scores['kl']:.6f}, llama.cpp {kl:.6f}; "
            f"same top token: {scores['top1']:.1%}, llama.cpp {top1:.1f}%",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plait", type=Path, required=True, help="the binary")
    parser.add_argument(
        "--llama-cpp",
        type=Path,
        required=True,
        help="its source folder, with llama-quantize and llama-perplexity in build/bin",
    )
    parser.add_argument("--text", type=Path, required=True, help="the text to score")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the converted models")
    args = parser.parse_args()
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        quality = check_quality(args.plait, args.llama_cpp, args.text, args.keep or Path(scratch))
        for check in (check_replies(args.plait), quality):
            for passed, report in check:
                print("ok    " if passed else "FAILED", report, flush=True)
                failures += not passed
    if failures:
        raise SystemExit(f"{failures} checks failed")


if __name__ == "__main__":
    main()
