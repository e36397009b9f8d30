"""Gives a GGUF model with random weights a real vocabulary and chat template.

A model that is too small for the vocabulary gets a new embedding and head, by which it always
replies `</think>Done` and stops. Scripts that check a server use these in place of real models.
"""

import argparse
from pathlib import Path
from typing import Any

import gguf
import numpy as np

TOKENS, TYPES = "tokenizer.ggml.tokens", "tokenizer.ggml.token_type"
# llama.cpp's copy of Qwen's vocabulary has padding in place of these.
QWEN_MARKUP = ["think", "tool_call", "tool_response"]


def contents(reader: Any, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    fields = [field for field in reader.fields.values() if field.name.startswith(prefix)]
    return {field.name: (field.contents(), field.types) for field in fields}


def add_qwen_markup(tokens: list[str], types: list[int]) -> None:
    spare = (index for index, token in enumerate(tokens) if token.startswith("[PAD"))
    for tag in (f"<{slash}{name}>" for name in QWEN_MARKUP for slash in ("", "/")):
        index = next(spare)
        tokens[index], types[index] = tag, gguf.TokenType.USER_DEFINED


def terse_tables(tokens: list[str], gains: Any) -> dict[str, Any]:
    """One large entry of a token's embedding outweighs the layers, and names the next token."""
    close, end = ("</think>", "<|im_end|>") if "</think>" in tokens else ("<channel|>", "<turn|>")
    reply = [tokens.index(token) for token in (close, "Done", end)]
    embedding = np.random.default_rng(1).standard_normal((len(tokens), len(gains)), np.float32)
    head = np.zeros_like(embedding)
    places = np.zeros(len(tokens), int)
    places[reply[:-1]] = [1, 2]
    embedding[np.arange(len(tokens)), places] = 1000
    head[reply, [0, 1, 2]] = 10 / gains[:3]
    return {"token_embd.weight": embedding, "output.weight": head}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "vocabulary", "template", "out"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()

    model: Any = gguf.GGUFReader(args.model)
    fields = contents(gguf.GGUFReader(args.vocabulary), "tokenizer.")
    tokens, types = fields[TOKENS][0], fields[TYPES][0]
    if "<|im_end|>" in tokens:
        add_qwen_markup(tokens, types)
    fields["tokenizer.chat_template"] = (args.template.read_text(), [gguf.GGUFValueType.STRING])
    tensors = {tensor.name: tensor for tensor in model.tensors}
    rows = int(tensors["token_embd.weight"].shape[1])
    replaced = (
        terse_tables(tokens, tensors["output_norm.weight"].data) if rows < len(tokens) else {}
    )
    types += [gguf.TokenType.NORMAL] * (rows - len(tokens))
    tokens += [f"[{index}]" for index in range(len(tokens), rows)]

    own = contents(model)
    architecture = own.pop("general.architecture")[0]
    own[f"{architecture}.context_length"] = (1 << 18, [gguf.GGUFValueType.UINT32])
    fields |= {key: own[key] for key in own if not key.startswith(("GGUF.", "tokenizer."))}
    out = gguf.GGUFWriter(args.out, architecture)
    for key, (value, kinds) in fields.items():
        out.add_key_value(key, value, *kinds)
    for name, tensor in tensors.items():
        if name in replaced:
            out.add_tensor(name, replaced[name])
        else:
            out.add_tensor(name, tensor.data, raw_dtype=tensor.tensor_type)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    main()
