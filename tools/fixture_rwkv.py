"""The RWKV fixtures, whose logits come from the rwkv and rwkv-x packages."""

import importlib
import os
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fixture_configs import VOCABULARY

WIDTH = 64
RANK = 16
SPARSE = {"moba_chunk_size": 8, "moba_topk": 2}


def matrix(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns) * columns**-0.5


def norm(name: str) -> dict[str, torch.Tensor]:
    return {f"{name}.weight": 0.5 + torch.rand(WIDTH), f"{name}.bias": 0.2 * torch.randn(WIDTH)}


def block(inner: int) -> dict[str, torch.Tensor]:
    tensors = norm("ln1") | norm("ln2") | {"ffn.x_k": torch.rand(1, 1, WIDTH)}
    tensors |= {"ffn.key.weight": matrix(inner, WIDTH), "ffn.value.weight": matrix(WIDTH, inner)}
    for name in "receptance", "key", "value", "output":
        tensors[f"att.{name}.weight"] = matrix(WIDTH, WIDTH)
    return tensors


def time_mix(head: int) -> dict[str, torch.Tensor]:
    tensors = norm("att.ln_x") | {"att.r_k": matrix(WIDTH // head, head)}
    for name in "x_r", "x_w", "x_k", "x_v", "x_a", "x_g", "k_k", "k_a":
        tensors[f"att.{name}"] = torch.rand(1, 1, WIDTH)
    for letter in "wavg":
        tensors[f"att.{letter}1"] = matrix(RANK, WIDTH).T
        tensors[f"att.{letter}2"] = matrix(WIDTH, RANK).T
    return tensors | {f"att.{letter}0": torch.randn(1, 1, WIDTH) - 1 for letter in "wav"}


def under(prefix: str, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {prefix + name: tensor.bfloat16().contiguous() for name, tensor in tensors.items()}


def rwkv7(blocks: int, head: int) -> dict[str, torch.Tensor]:
    tensors = norm("blocks.0.ln0") | norm("ln_out")
    tensors |= {f"{name}.weight": 2 * matrix(VOCABULARY, WIDTH) for name in ("emb", "head")}
    for index in range(blocks):
        tensors |= under(f"blocks.{index}.", block(WIDTH) | time_mix(head))
    return tensors


def upstream(package: str) -> Any:
    """Imports a package's model with its TorchScript turned off."""
    os.environ |= {"RWKV_V7_ON": "1", "RWKV_JIT_ON": "0", "RWKV_CUDA_ON": "0"}
    with mock.patch.object(torch, "jit", ScriptModule=torch.nn.Module) as jit:
        jit.script = jit.script_method = lambda function: function
        return importlib.import_module(f"{package}.model")


def save_rwkv(folder: Path, sparse: bool, tokens: torch.Tensor) -> torch.Tensor:
    path = folder / "model.pth"
    if sparse:
        torch.save(under("rwkv.", rwkv7(1, 64)) | under("moba.0.", block(4 * WIDTH)), path)
        package = upstream("rwkv_x")
        model = package.RWKV_X(str(path), "cpu fp32", package.RWKV_X_Config(**SPARSE))
    else:
        torch.save(under("", rwkv7(2, 32)), path)
        model = upstream("rwkv").RWKV(str(path.with_suffix("")), "cpu fp32")
    # Only RWKV-X's one-token path selects chunks.
    state, rows = None, []
    for token in tokens.tolist():
        row, state = model.forward([token], state)
        rows.append(row.flatten())
    return torch.stack(rows)
