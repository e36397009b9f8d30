"""Derives crates/plait-text/data/rwkv-world.bin from the `rwkv` package's World vocabulary."""

import ast
from importlib.resources import files
from pathlib import Path

TARGET = Path(__file__).parent.parent / "crates/plait-text/data/rwkv-world.bin"


def main() -> None:
    packed = bytearray()
    with (files("rwkv") / "rwkv_vocab_v20230424.txt").open(encoding="utf-8") as lines:
        for expected_id, line in enumerate(lines, start=1):
            token_id, rest = line.split(" ", 1)
            literal, length = rest.rsplit(" ", 1)
            value = ast.literal_eval(literal)
            token = value.encode() if isinstance(value, str) else value
            assert (int(token_id), int(length)) == (expected_id, len(token)), line
            packed += bytes([len(token)]) + token
    TARGET.write_bytes(packed)


if __name__ == "__main__":
    main()
