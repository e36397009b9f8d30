"""Other forms that weights are published in: FP4, FP8, and RWKV-7 under its port's names."""

import re
from typing import Any

import torch
from torch import Tensor

Weights = dict[str, Tensor]

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
ROUTED_EXPERT = re.compile(r"\.experts\.\d+\.w\d\.weight$")
FLA_NAMES = [
    (r"^emb", "model.embeddings"),
    (r"^head", "lm_head"),
    (r"^ln_out", "model.norm"),
    (r"^blocks", "model.layers"),
    (r"\.ln0", ".pre_norm"),
    (r"\.ln1", ".attn_norm"),
    (r"\.ln2", ".ffn_norm"),
    (r"\.ln_x", ".g_norm"),
    (r"\.att\.(?=receptance|key|value|output)(.)\w+", r".att.\1_proj"),
    (r"\.([wavg])0$", r".\1_lora.lora.2.bias"),
    (r"\.([wavg])1$", r".\1_lora.lora.0.weight"),
    (r"\.([wavg])2$", r".\1_lora.lora.2.weight"),
    (r"\.att\.", ".attn."),
]


def to_fp4(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DeepSeek's packed codes and their scales, and the weights that those stand for."""
    groups = matrix.float().unflatten(1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().exp2()
    levels = ((groups / scales).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (levels + 8 * (groups < 0)).flatten(1).to(torch.uint8)
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
    rounded = (E2M1[levels] * groups.sign() * scales).flatten(1)
    return packed, scales[..., 0].to(torch.float8_e8m0fnu), rounded


def to_fp8(matrix: Tensor, scale_type: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """E4M3 codes with a random scale per tile, and the weights that those stand for."""
    rows, columns = matrix.shape
    scales = ((1 + torch.rand(-(-rows // 128), -(-columns // 128))) / 64).to(scale_type)
    tiles = torch.kron(scales.float(), torch.ones(128, 128))[:rows, :columns]
    codes = (matrix.float() / tiles).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * tiles


def packed(weights: Weights, fp8: str | None = None) -> tuple[Weights, Weights]:
    """Tensors to store and the weights they stand for, with FP8 for the names that match `fp8`.

    DeepSeek's routed experts become FP4.
    """
    stored, rounded = dict(weights), dict(weights)
    for name, matrix in weights.items():
        deepseek = not name.startswith("model.")
        scales = name.replace(".weight", ".scale") if deepseek else f"{name}_scale_inv"
        if ROUTED_EXPERT.search(name):
            stored[name], stored[scales], rounded[name] = to_fp4(matrix)
        elif fp8 and re.search(fp8, name):
            scale_type = torch.float8_e8m0fnu if deepseek else torch.float32
            stored[name], stored[scales], rounded[name] = to_fp8(matrix, scale_type)
    return stored, rounded


def to_fla(weights: Weights) -> tuple[dict[str, Any], Weights]:
    """The config and tensors of an RWKV-7 model in flash-linear-attention's layout."""
    ported = {}
    for name, tensor in weights.items():
        if re.match(r"blocks\.0\.att\.v\d", name):
            continue
        if re.search(r"\.([wav]0|k_[ka])$", name):
            tensor = tensor.flatten()
        for pattern, replacement in FLA_NAMES:
            name = re.sub(pattern, replacement, name)
        transposed = "_lora" in name and name.endswith("weight")
        ported[name] = tensor.T.contiguous() if transposed else tensor
    vocabulary, width = weights["emb.weight"].shape
    config = {
        "model_type": "rwkv7",
        "architectures": ["RWKV7ForCausalLM"],
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": len(weights["blocks.0.ffn.key.weight"]),
        "num_hidden_layers": sum(name.endswith("r_k") for name in weights),
        "head_dim": weights["blocks.0.att.r_k"].shape[1],
        "norm_eps": 1e-5,
    }
    for letter, key in zip("wavg", ["decay", "a", "v", "gate"], strict=True):
        config[f"{key}_low_rank_dim"] = len(weights[f"blocks.1.att.{letter}2"])
    return config, ported
