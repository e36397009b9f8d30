"""Write the fixtures of plait-weights, with what `gguf` and PyTorch decode them to.

Decoded rows are recorded as CRC-32s of their float32 bytes, with every NaN made the same.
"""

import argparse
import collections
import zlib
from pathlib import Path

import gguf
import numpy as np
import numpy.typing as npt
import torch
from gguf import GGMLQuantizationType
from safetensors.torch import save_file

FIXTURES = Path(__file__).parents[1] / "crates/plait-weights/tests/fixtures"
FORMATS = (
    "F32 F16 BF16 Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K "
    "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S IQ4_NL IQ4_XS MXFP4"
)


def checksums(rows: npt.NDArray[np.float32]) -> list[int]:
    canonical = np.where(np.isnan(rows), np.float32("nan"), rows).astype("<f4")
    return [zlib.crc32(row.tobytes()) for row in canonical]


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_formats(out: Path, rows: int, rng: np.random.Generator) -> None:
    """Random bytes in every format, and bell-shaped weights as ggml rounds them."""
    writer = gguf.GGUFWriter(out / "formats.gguf", "fixture")
    for name in FORMATS.split():
        kind = GGMLQuantizationType[name]
        block, size = gguf.GGML_QUANT_SIZES[kind]
        blocks = {1: 300, 32: 19, 256: 3}[block]
        data = rng.integers(0, 256, (rows, blocks * size), dtype=np.uint8)
        writer.add_tensor(name, data, raw_dtype=kind)
        with np.errstate(all="ignore"):
            sums = checksums(gguf.quants.dequantize(data, kind))
        writer.add_key_value(name, sums, gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT32)
    weights = (0.02 * rng.standard_t(5, (rows, 608))).astype(np.float16)
    weights[0, :32] = 0
    writer.add_tensor("original", weights)
    for kind in GGMLQuantizationType.Q8_0, GGMLQuantizationType.Q4_0:
        rounded = gguf.quants.quantize(weights.astype(np.float32), kind)
        writer.add_tensor(f"rounded.{kind.name}", rounded, raw_dtype=kind)
    finish(writer)


def write_small(path: Path, tensors_per_shard: int) -> None:
    """One of each kind of metadata and tensor."""
    writer = gguf.GGUFWriter(path, "fixture", split_max_tensors=tensors_per_shard)
    writer.add_block_count(2)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_head_count_kv([4, 0])
    writer.add_int8("fixture.negative", -3)
    writer.add_uint64("fixture.large", 2**63 + 1)
    writer.add_add_bos_token(True)
    writer.add_token_list([f"é{i}" for i in range(20)])
    writer.add_token_scores([i / 2 for i in range(20)])
    writer.add_token_types([i % 3 for i in range(20)])
    writer.add_tensor("cube", np.arange(24, dtype=np.float32).reshape(2, 3, 4))
    writer.add_tensor("ids", np.array([-1, 7], dtype=np.int32))
    writer.add_tensor("blocks", np.ones((2, 18), np.uint8), raw_dtype=GGMLQuantizationType.Q4_0)
    writer.add_tensor("ternary", np.ones((1, 66), np.uint8), raw_dtype=GGMLQuantizationType.TQ2_0)
    writer.add_tensor("last", np.arange(16, dtype=np.float16))
    finish(writer)


def random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def write_scaled(out: Path) -> None:
    """FP8 with partial tiles at both edges, and FP4 in DeepSeek's layout."""
    fp8 = random_bytes(0, 256, 130, 288).view(torch.float8_e4m3fn)
    fp4 = random_bytes(0, 256, 5, 144)
    tensors = {
        "fp8": fp8,
        "fp8.f32": torch.rand(2, 3),
        "fp8.e8m0": random_bytes(100, 140, 2, 3).view(torch.float8_e8m0fnu),
        "fp4": fp4.view(torch.int8),
        "fp4.packed": fp4.clone().view(torch.float4_e2m1fn_x2),
        "fp4.e8m0": random_bytes(0, 250, 5, 9).view(torch.float8_e8m0fnu),
    }
    decoded = {}
    for name in "fp8.f32", "fp8.e8m0":
        tiles = torch.kron(tensors[name].float(), torch.ones(128, 128))
        decoded[name] = fp8.float() * tiles[:130, :288]
    codes = torch.stack([fp4 & 15, fp4 >> 4], dim=-1).flatten(1).int()
    sign, exponent, mantissa = 1 - 2 * (codes >> 3), codes >> 1 & 3, (codes & 1) / 2
    values = torch.where(exponent == 0, mantissa, (1 + mantissa) * 2.0 ** (exponent - 1))
    scales = tensors["fp4.e8m0"].float().repeat_interleave(32, dim=1)
    # Adding zero drops the sign of a zero, which integer levels do not keep.
    decoded["fp4.e8m0"] = sign * values * scales + 0.0
    for name, rows in decoded.items():
        tensors[f"{name}.checksums"] = torch.tensor(checksums(rows.numpy()))
    save_file(tensors, out / "scaled.safetensors")


def write_state(out: Path) -> None:
    """A state dict with the views that torch.save keeps, and the same tensors laid out plainly."""
    shared = torch.randn(4, 6).bfloat16()
    state = collections.OrderedDict(torch.nn.Linear(3, 2).state_dict())
    vars(state)["_metadata"] = {"": {"version": 1}}
    state.update(
        whole=shared,
        rows=shared[1:3],
        columns=shared[:, 2:5],
        transposed=shared.T,
        permuted=torch.randn(2, 3, 4).half().permute(2, 0, 1),
        vector=torch.nn.Parameter(torch.randn(1, 1, 5)),
        scalar=torch.tensor(2.5),
        ids=torch.tensor([-1, 2**40]),
        double=torch.zeros(2, dtype=torch.float64),
        empty=torch.zeros(0, 3),
    )
    plain = {name: tensor.detach().contiguous().clone() for name, tensor in state.items()}
    save_file(plain, out / "state.safetensors")
    state.update(step=2**40, rate=0.1, notes=["a", None])
    for protocol in 2, 4:
        torch.save(state, out / f"state-{protocol}.pth", pickle_protocol=protocol)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=FIXTURES)
    parser.add_argument("--rows", type=int, default=4, help="rows of each format")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(1)
    write_formats(args.out, args.rows, np.random.default_rng(1))
    write_small(args.out / "small.gguf", 0)
    write_small(args.out / "split.gguf", 2)
    write_scaled(args.out)
    write_state(args.out)


if __name__ == "__main__":
    main()
