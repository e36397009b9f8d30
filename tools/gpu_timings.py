"""The timings of check_gpu.py. Targets and llama.cpp's figures are for an H100, or as stated."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpu_rig import Rig, Row


class Work(NamedTuple):
    what: str
    case: str
    peer: int | None = None
    cuda: int | None = None
    vulkan: int | None = None


PREFILL, DECODE = ("prefill 4,096", "prompt=4096"), ("decode", "generate=128")
SPEEDS = {
    "qwen3.5-0.8b": [Work(*PREFILL, 35_213, 100_000), Work(*DECODE, 598, 1200)],
    "qwen3.5-9b": [
        Work(*PREFILL, 9060, 27_000, 6750),
        Work("prefill 256", "prompt=256", 6547, 13_000),
        Work(*DECODE, 224, 450, 270),
        Work("decode at depth 32,768", "generate=128,depth=32768", 197, 380),
        Work("decode of 8 sequences", "sequences=8,prompt=128,generate=128", 773, 2000),
        Work("decode of 32 sequences", "sequences=32,prompt=128,generate=128", 1769, 4500),
    ],
    "rwkv7-7.2b": [Work(*PREFILL, 6391, 20_000), Work(*DECODE, 162, 400)],
    "gemma4-31b": [Work(*PREFILL, 2607, 7000), Work(*DECODE, 77, 130)],
    "qwen3.5-35b-a3b": [Work(*PREFILL, 9920, 25_000), Work(*DECODE, 239, 480)],
}
VAST = ["decode of 32 sequences"]
# Too large for files, so plait draws their weights. The targets are for an H200.
GIANTS = {
    "deepseek": ("DeepSeek-V4-Flash", [Work(*PREFILL, None, 4000), Work(*DECODE, None, 220)], []),
    "glm": ("GLM-5.2", [Work(*PREFILL), Work(*DECODE)], ["--layers", "fit"]),
}
GIANT_RECIPE = "q2_k+q8_0"
MOST_START_SECONDS = 5


def rows(rig: Rig, name: str, works: list[Work], results: Any) -> Iterator[Row]:
    if results[0]["hosted"]:
        yield Row(f"{name}, on the CPU", results[0]["hosted"])
    for work, result in zip(works, results, strict=True):
        part = "decode" if result["generate"] else "prefill"
        speed, target = result[f"{part}_tps"], getattr(work, rig.args.device, None)
        found = f"{speed:,.0f}"
        if rig.args.stages and (stages := result[f"{part}_stage_ms"]):
            found += (
                " (µs a token: " + ", ".join(f"{k} {1e3 * v:.3g}" for k, v in stages.items()) + ")"
            )
        yield Row(
            f"{name}, {work.what}",
            found,
            f"{target:,}" if target else "",
            speed >= target if target else None,
            f"{work.peer:,} ({speed / work.peer:.2f}×)" if work.peer else "",
        )


def speed(rig: Rig, name: str) -> Iterator[Row]:
    # Only CUDA has room for the state of the deepest and the widest case together.
    works = [work for work in SPEEDS[name] if rig.args.device == "cuda" or work.what not in VAST]
    return rows(rig, name, works, rig.bench(rig.model(name), [work.case for work in works]))


def giant(rig: Rig, part: str) -> Iterator[Row]:
    name, works, flags = GIANTS[part]
    config = rig.needed("reference") / "configs" / f"{name}.json"
    results = rig.bench(config, [work.case for work in works], "--random", GIANT_RECIPE, *flags)
    return rows(rig, f"{name}, {results[0]['layers']} layers", works, results)


def start(rig: Rig) -> Iterator[Row]:
    def seconds() -> float:
        started = time.perf_counter()
        rig.plait("run", model, "Hello", "--max-tokens", 8)
        return time.perf_counter() - started

    model = rig.model("qwen3.5-9b")
    first, again = seconds(), seconds()
    yield Row("qwen3.5-9b, a first run of 8 tokens", f"{first:.1f} s")
    is_quick = again < MOST_START_SECONDS
    yield Row("The same again", f"{again:.1f} s", f"under {MOST_START_SECONDS} s", is_quick)
