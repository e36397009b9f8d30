"""The texts, conversations and small tokenizers on which plait-text is compared with Python."""

import json
import random
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    models,
    normalizers,
    pre_tokenizers,
    trainers,
)

Json = dict[str, Any]

FRAGMENTS = [
    *[
        "the",
        "The",
        "plait",
        "aaa",
        "a",
        "'s",
        "'LL",
        "'re",
        "1",
        "23",
        "4567",
        "½",
        "٣",
        "!",
        "?!",
        "_x",
        "(",
        "<",
        ">",
    ],
    *[" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "▁", "\\n", '"', "\x7f"],
    *["é", "e\u0301", "x\u0301", "नमस्ते", "日本語", "カナ", "привет", "🙂", "👩‍🔬"],
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# By the name that a GGUF gives each pre-tokenizer.
PATTERNS = {
    "gpt-2": [],
    "smollm": [],
    "llama-bpe": [CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + SPACES],
    "qwen2": [CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + SPACES],
    "qwen35": [CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + SPACES],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[一-龥぀-ゟ゠-ヿ]+",
        (
            "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
            "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+"
        ),
    ],
}
PATTERNS["glm4"] = PATTERNS["llama-bpe"]
SENTENCE_PIECE = ["gemma4", "llama2", "metaspace-first", "metaspace-always"]


def texts(count: int, extra: list[str], seed: int = 1) -> list[str]:
    draw = random.Random(seed)
    return [
        "",
        *("".join(draw.choices(FRAGMENTS + extra, k=draw.randrange(1, 16))) for _ in range(count)),
    ]


def small_tokenizer(style: str, control: list[str], added: list[str]) -> Tokenizer:
    """Trained without cutting at words, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    corpus = texts(300, [], seed=2)
    if style in PATTERNS:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        tokenizer.train_from_iterator(
            corpus, trainers.BpeTrainer(vocab_size=420, initial_alphabet=alphabet)
        )
        steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in PATTERNS[style]]
        digits = [pre_tokenizers.Digits(individual_digits=True)] if style == "smollm" else []
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not steps)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*digits, *steps, last])
        tokenizer.normalizer = normalizers.NFC() if style.startswith("qwen") else None
        tokenizer.model.ignore_merges = style in ("llama-bpe", "glm4")
    else:
        corpus = [text.replace(" ", "▁").replace("🙂", "") for text in corpus]
        tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=200))
        trained = json.loads(tokenizer.to_str())["model"]
        pieces = [*trained["vocab"], *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        tokenizer = Tokenizer(
            models.BPE(vocabulary, [tuple(pair) for pair in trained["merges"]], byte_fallback=True)
        )
        replace = normalizers.Replace(" ", "▁")
        if style == "gemma4":
            tokenizer.normalizer = replace
            tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
        elif style == "llama2":
            tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), replace])
        else:
            scheme = style.removeprefix("metaspace-")
            tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.add_special_tokens(control)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in added])
    return tokenizer


def conversations() -> list[Json]:
    """Each has `messages`, `tools`, `variables` and `add_generation_prompt`."""

    def say(role: str, content: str, **rest: object) -> Json:
        return {"role": role, "content": content, **rest}

    def call(identifier: str, name: str, arguments: Json) -> Json:
        return {
            "type": "function",
            "id": identifier,
            "function": {"name": name, "arguments": arguments},
        }

    def tool(name: str, description: str, properties: Json) -> Json:
        parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
        return {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": parameters},
        }

    properties = {
        "path": {"type": "string", "description": "Où? <a> & 'b' \"c\"\n"},
        "Limit": {"type": "number", "minimum": 1e-5, "default": None, "nullable": True},
        "modes": {"type": "array", "items": {"type": "string", "enum": ["r", "w"]}},
        "description": {
            "type": "object",
            "properties": {"deep": {"type": "boolean"}},
            "required": ["deep"],
        },
        "either": {"type": ["string", "null"], "enum": ["x", "it's"]},
    }
    tools = [tool("read", "Reads a file.", properties), tool("now", "Tells the time 🙂", {})]
    arguments = {
        "path": " a<b>.rs\n",
        "Limit": 2.5e-7,
        "n": -3,
        "big": 1e16,
        "whole": 2.0,
        "on": True,
        "off": None,
    }
    arguments |= {"modes": ["r", "日本", 1], "description": {"z": False, "a": [], "m": {}}}
    system, question = (
        say("system", "Be brief. "),
        say("user", "  Is a < b[0] > c?\n\nSay why. 日本語\n"),
    )
    calls = [call("c1", "read", arguments), call("c2", "now", {})]
    calling = say("assistant", "", reasoning_content="I need the file.", tool_calls=calls)
    results = [
        say("tool", '{"text": "a < b"}', tool_call_id="c1"),
        say("tool", "noon", tool_call_id="c2", name="now"),
    ]
    answer = say("assistant", "Yes.\n\nIt is. ", reasoning_content="\nCompare them.\n")
    tagged = "<|channel>thought\nHm.<channel|><think>\nHm.\n</think>\n\nYes."
    again = say("user", "Again")
    histories: list[tuple[list[Json], list[Json]]] = [
        ([question], []),
        ([system, question, answer], []),
        ([system, question, answer, again], []),
        ([question, say("assistant", tagged), again, say("user", "")], []),
        ([question, answer, system, again], []),
        ([question], tools),
        ([system, question, calling, *results], tools),
        ([question, {**calling, "content": "Looking."}, *results, answer, again], tools),
        ([question, calling, *results, answer, again], []),
    ]
    keep = {
        "enable_thinking": True,
        "clear_thinking": False,
        "drop_thinking": False,
        "preserve_thinking": True,
    }
    settings: list[Json] = [{}, {"enable_thinking": True}, {"enable_thinking": False}]
    settings += [{**keep, "reasoning_effort": "max", "response_format": {"type": "object"}}]
    return [
        {
            "messages": messages,
            "tools": offered,
            "variables": variables,
            "add_generation_prompt": prompt,
        }
        for messages, offered in histories
        for variables in settings
        for prompt in (True, False)
    ]
