"""The checks of check_gpu.py that time nothing."""

import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from capturing import TOLERANCE, Logits, capture, divergence, recorded, upstream_error
from gpu_models import VOCABULARY
from gpu_rig import Rig, Row, run
from serving import running

MOST_KL = 4e-3
# The rows of a step on each path through the kernels.
PATHS = {"prefill": "512", "decode": "1"}
# The sanitizer is slow, so by default it sees only the tests that cover the most kinds of kernel.
SANITIZED = ["heads_agree", "gives_trees", "experts_agree", "sources_sel"]


def within(what: str, value: float, limit: float) -> Row:
    return Row(what, f"{value:.1e}", f"under {limit:.0e}", value < limit)


def same(what: str, are_same: bool) -> Row:
    return Row(what, "same" if are_same else "different", "same", are_same)


def families(rig: Rig) -> Iterator[Row]:
    def check(model: Path) -> Row:
        options = [["--exact", "--chunk", chunk, *rig.device] for chunk in PATHS.values()]
        try:
            runs = [capture(rig.args.plait, model, recorded(model), flags) for flags in options]
        except SystemExit as failure:
            return Row(model.name, str(failure), passed=False)
        error = max(upstream_error(model, logits) for logits in runs)
        return within(f"{model.name}, exact, from upstream", error, TOLERANCE)

    yield from rig.together(check, sorted((rig.needed("reference") / "checkpoints").iterdir()))


def captures(rig: Rig, model: Path, options: list[list[str]]) -> list[Logits]:
    """The logits of the same random tokens, under each list of options."""
    tokens = np.random.default_rng(1).integers(0, VOCABULARY, rig.args.tokens, dtype=np.int32)
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        save_file({"tokens": tokens}, file.name)
        shared = ["--context", str(len(tokens)), *rig.device]
        return rig.together(
            lambda flags: capture(rig.args.plait, model, Path(file.name), flags + shared), options
        )


def rounding(rig: Rig, name: str, what: str) -> Iterator[Row]:
    paths = [["--chunk", chunk] for chunk in PATHS.values()]
    exact, *runs = captures(rig, rig.model(name), [["--exact"], *paths, *paths])
    for path, first, second in zip(PATHS, runs, runs[len(PATHS) :], strict=False):
        yield within(f"{what}: KL from exact, {path}", divergence(exact, first), MOST_KL)
        yield same(f"{what}: bits of two runs, {path}", first.tobytes() == second.tobytes())


def outliers(rig: Rig) -> Iterator[Row]:
    return rounding(rig, "outliers", "Outlier channels")


def large(rig: Rig) -> Iterator[Row]:
    """Capture refuses logits that are not finite."""
    return rounding(rig, "large", "Activations beyond 65,504")


def real(rig: Rig) -> Iterator[Row]:
    model = rig.needed("real_model")
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        # A token of English text has about four characters.
        file.write(rig.needed("text").read_text(encoding="utf-8")[: 4 * rig.args.tokens])
        file.flush()
        exact, ours = (
            capture(rig.args.plait, model, Path(file.name), ["--context", "4096", *flags])
            for flags in (["--exact", "--device", "cpu"], rig.device)
        )
    yield within(f"{model.name}: KL from exact", divergence(exact, ours), MOST_KL)


def sameness(rig: Rig) -> Iterator[Row]:
    """A prompt of one token is read as decoded ones are, whatever shares its step."""
    serve = [rig.args.plait, "serve", rig.model("outliers"), "--port", 0, "--context", 8192]
    serve += ["--cache-memory", "1GB", "--cache-size", "0MB", *rig.device]
    prompts = range(300, 308)

    def reply(server: Any, token: int) -> Any:
        # With only two tokens to choose from, the text repeats itself, so drafts are made.
        bias = {"400": 50, "401": 50}
        request = {"prompt": [token], "max_tokens": 48, "temperature": 0, "logit_bias": bias}
        return server.post("/v1/completions", request | {"logprobs": 5})["choices"][0]["logprobs"]

    with running(*serve, "--speculate", "off") as server, ThreadPoolExecutor(8) as pool:
        alone = [reply(server, token) for token in prompts]
        batched = list(pool.map(lambda token: reply(server, token), prompts))
    yield same("Decoded log probabilities, alone and in a batch", batched == alone)
    with running(*serve) as server:
        speculated = [reply(server, token) for token in prompts]
        drafted = server.metrics()["plait_drafted_tokens_total"]
    yield same("Decoded log probabilities, with and without speculation", speculated == alone)
    yield Row("Tokens drafted for that", f"{drafted:.0f}", "some", drafted > 0)


def placement(rig: Rig) -> Iterator[Row]:
    model, flags = rig.model("experts"), ["--exact", "--context", rig.args.tokens]
    whole = rig.bench(model, ["generate=1"], *flags, "--repetitions", 1)[0]["gpu_memory_bytes"]
    size = model.stat().st_size
    shares = {"experts": 0.3, "matrices": 0.9}
    limits = [["--gpu-memory", f"{int(whole - share * size)}B"] for share in shares.values()]
    unsplit, *splits = captures(rig, model, [["--exact", *limit] for limit in [[], *limits]])
    for part, limit, logits in zip(shares, limits, splits, strict=True):
        found = re.search("on the CPU +(.*)", rig.plait("info", model, *flags, *limit).stdout)
        hosted = found[1] if found else "nothing"
        yield Row("On the CPU", hosted, f"some {part}", part in hosted)
        yield within("That, exact, from the GPU alone", np.abs(logits - unsplit).max(), TOLERANCE)
    refusal = run(
        rig.args.plait, "run", model, "hi", "--gpu-memory", "1MB", *rig.device, check=False
    )
    is_clear = refusal.returncode == 1 and "is available" in refusal.stderr
    yield Row("Too little GPU memory", f"status {refusal.returncode}", "an error", is_clear)


def conformance_run(rig: Rig, wrapper: list[str], filters: list[str]) -> tuple[bool, str]:
    env = {"PLAIT_TEST_DEVICES": rig.args.device, "RUST_BACKTRACE": "0"}
    env["PLAIT_TEST_KERNELS"] = str(rig.args.scratch / "test-kernels")
    Path(env["PLAIT_TEST_KERNELS"]).mkdir(exist_ok=True)
    result = run(*wrapper, rig.needed("conformance"), *filters, env=env, check=False)
    output = result.stdout + result.stderr
    if result.returncode != 0:
        print(output[-6000:], flush=True)
    return result.returncode == 0, output


def conformance(rig: Rig) -> Iterator[Row]:
    passed, output = conformance_run(rig, [], ["--include-ignored"])
    counts = re.search(r"\d+ passed; \d+ failed", output)
    what = "Operations, and attention at real sizes"
    yield Row(what, counts[0] if counts else "crashed", "0 failed", passed)


def sanitizer(rig: Rig) -> Iterator[Row]:
    passed, output = conformance_run(
        rig, ["compute-sanitizer", "--error-exitcode=9"], rig.args.sanitized
    )
    errors = re.search(r"ERROR SUMMARY: (\d+ error\w*)", output)
    yield Row("compute-sanitizer", errors[1] if errors else "did not run", "0 errors", passed)
