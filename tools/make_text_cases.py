"""Records what Python's tokenizers and templates produce, for plait-text's tests to compare with.

    make_text_cases.py fixtures crates/plait-text/tests/fixtures    # the committed set
    make_text_cases.py {splitters,smollm,world,templates} OUT       # run by the ignored tests

Each writes models and a `cases.json` into the folder. The last three read outside data from
PLAIT_REFERENCE, PLAIT_LLAMA_CPP and PLAIT_TRL.
"""

import json
import os
import runpy
import shutil
import sys
from collections.abc import Callable, Iterator
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

import jinja2
from huggingface_hub import snapshot_download
from rwkv.rwkv_tokenizer import TRIE_TOKENIZER
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from text_samples import (
    PATTERNS,
    SENTENCE_PIECE,
    Json,
    conversations,
    small_tokenizer,
    texts,
)

# llama.cpp's converter needs its own copy of the `gguf` package.
if "PLAIT_LLAMA_CPP" in os.environ:
    sys.path[:0] = [os.environ["PLAIT_LLAMA_CPP"], os.environ["PLAIT_LLAMA_CPP"] + "/gguf-py"]
import gguf

CHATML = ["<|im_start|>", "<|im_end|>"]
THINK = ["<think>", "</think>"]
CALLS = [*THINK, "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
WORLD = Path(str(files("rwkv")))
# Uses each Python habit that real templates rely on.
HABITS = """\
{% set count = namespace(turns=0) %}
{% if tools is not none %}
    {% for tool in tools %}
{{ tool | tojson }} {{ tool.function | tojson(indent=2, sort_keys=true) }}
{{ tool | tojson(ensure_ascii=true, separators=(",", ":")) }}
    {% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{% continue %}{% endif %}
    {% set count.turns = count.turns + 1 %}
<|im_start|>{{ message.role.upper() }} {{ count.turns }} {{ message.get("name") }}
    {%- generation %} {{ message.content.split("</think>")[-1].lstrip("\\n") | trim }}
    {%- endgeneration +%}
    {% for call in message.tool_calls %}
        {% for key, value in call.function.arguments.items() %}
{{ key }}={{ value }} {{ value | string }} {{ value | tojson }}
{{ value is iterable }} {{ value is sequence }}
        {% endfor %}
    {% endfor %}
{{ eos_token }}
{% endfor %}
{{ strftime_now("%Y") | length }}{{ "<think>" if enable_thinking }}
"""


def outside(variable: str) -> Path:
    return Path(os.environ[variable])


def wikitext() -> str:
    return (outside("PLAIT_REFERENCE").parent / "bench/wikitext2-test.txt").read_text(
        encoding="utf-8"
    )


def write_folder(
    folder: Path, model_type: str, tokenizer: Tokenizer | None = None, **settings: str
) -> str:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    if tokenizer:
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    if settings:
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return f"{folder.name}/config.json"


def close(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path: Path, tokenizer: Tokenizer, style: str) -> str:
    ids = range(tokenizer.get_vocab_size())
    added = {
        index: 3 if token.special else 4
        for index, token in tokenizer.get_added_tokens_decoder().items()
    }
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gemma4" if style == "gemma4" else "gpt2")
    writer.add_tokenizer_pre(style)
    writer.add_token_list([str(tokenizer.id_to_token(index)) for index in ids])
    writer.add_token_types([added.get(index, 1) for index in ids])
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_eos_token_id(tokenizer.get_vocab()["<|im_end|>"])
    writer.add_chat_template(
        "{% for m in messages %}<|im_start|>{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    writer.add_sampling_temp(0.5)
    writer.add_sampling_top_k(20)
    close(writer)
    return path.name


def ids_by(tokenizer: Tokenizer) -> Callable[[str], list[int]]:
    return lambda text: tokenizer.encode(text).ids


def encodings(models: list[str], encode: Callable[[str], list[int]], samples: list[str]) -> Json:
    return {"models": models, "texts": [(text, encode(text)) for text in samples]}


def chats(models: list[str], tokenizer: PreTrainedTokenizerBase, samples: list[Json]) -> Json:
    """A conversation that the template refuses gets no prompt."""

    def apply(chat: Json) -> Json:
        options = {
            "tools": chat["tools"] or None,
            "add_generation_prompt": chat["add_generation_prompt"],
        }
        options |= chat["variables"]
        try:
            prompt = tokenizer.apply_chat_template(chat["messages"], tokenize=False, **options)
        except jinja2.TemplateError:
            return chat
        ids = tokenizer.apply_chat_template(chat["messages"], return_dict=False, **options)
        return {**chat, "prompt": prompt, "ids": ids}

    return {"models": models, "chats": [apply(chat) for chat in samples]}


def splitters(out: Path, count: int = 5000) -> Iterator[Json]:
    for style in [*PATTERNS, *SENTENCE_PIECE]:
        tokenizer = small_tokenizer(style, CHATML, [*THINK, "@@"])
        samples = texts(count, [*CHATML, "<think>", "@@", "@"])
        case = encodings(
            [write_folder(out / style, "llama", tokenizer)], ids_by(tokenizer), samples
        )
        if style.startswith("qwen"):
            tokenizer.normalizer = None  # A GGUF has none.
            yield encodings(
                [write_gguf(out / f"{style}.gguf", tokenizer, style)], ids_by(tokenizer), samples
            )
        elif style in [*PATTERNS, "gemma4"]:
            case["models"].append(write_gguf(out / f"{style}.gguf", tokenizer, style))
        yield case


def fixtures(out: Path) -> Iterator[Json]:
    yield from splitters(out, 40)
    world_tokenizer = TRIE_TOKENIZER(WORLD / "rwkv_vocab_v20230424.txt")
    yield encodings([write_folder(out / "rwkv", "rwkv7")], world_tokenizer.encode, texts(40, []))
    tokenizer = small_tokenizer("qwen35", CHATML, THINK)
    settings = {"chat_template": HABITS, "eos_token": "<|im_end|>"}
    model = write_folder(out / "habits", "llama", tokenizer, **settings)
    yield chats(
        [model],
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings),
        conversations()[2::26],
    )


def smollm(out: Path) -> Iterator[Json]:
    folder = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.txt"]
    )
    converter = str(outside("PLAIT_LLAMA_CPP") / "convert_hf_to_gguf.py")
    sys.argv = [converter, folder, "--vocab-only", "--outfile", str(out / "smollm.gguf")]
    runpy.run_path(converter, run_name="__main__")
    models = [f"{folder}/config.json", "smollm.gguf"]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    yield encodings(models, tokenizer.encode, [wikitext(), "a" * 200_000])
    yield chats(models, tokenizer, conversations())
    published = Tokenizer.from_file(f"{folder}/tokenizer.json")
    yield encodings(models, ids_by(published), texts(2000, CHATML))


def world(out: Path) -> Iterator[Json]:
    from conversion.base import TextModel

    shutil.copy(outside("PLAIT_REFERENCE") / "checkpoints/rwkv7/model.pth", out / "bare.pth")
    writer = gguf.GGUFWriter(out / "world.gguf", "rwkv7")
    TextModel._set_vocab_rwkv_world(
        SimpleNamespace(dir_model=WORLD, hparams={}, gguf_writer=writer)
    )
    close(writer)
    tokenizer = TRIE_TOKENIZER(WORLD / "rwkv_vocab_v20230424.txt")
    every_token = b"".join(tokenizer.idx2token.values()).decode(errors="ignore")
    samples = [wikitext(), every_token, "a" * 200_000, *texts(2000, [])]
    yield {**encodings(["bare.pth", "world.gguf"], tokenizer.encode, samples), "stop_tokens": [0]}


def templates(out: Path) -> Iterator[Json]:
    """Each real template, over a small vocabulary with its family's added tokens."""
    llama_cpp, trl = (
        outside("PLAIT_LLAMA_CPP") / "models/templates",
        outside("PLAIT_TRL") / "trl/chat_templates",
    )
    gemma = ["<bos>", "<eos>", '<|"|>', "<|think|>"]
    gemma += [
        tag
        for n in ("turn", "tool", "tool_call", "tool_response", "channel")
        for tag in (f"<|{n}>", f"<{n}|>")
    ]
    glm = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
    llama = [
        "<|begin_of_text|>",
        "<|eot_id|>",
        "<|eom_id|>",
        "<|start_header_id|>",
        "<|end_header_id|>",
    ]
    deepseek = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
    families = [
        (
            "qwen35",
            CHATML,
            CALLS,
            "Qwen3.5-4B Qwen-Qwen3-0.6B Qwen3-Coder qwen3_5_think qwen3_5_nothink",
        ),
        ("gemma4", gemma, [], "google-gemma-4-31B-it gemma4_v5 gemma4_v10"),
        ("glm4", glm, [*CALLS, "<arg_key>", "</arg_key>"], "glm5 glm5_1 glm5_2"),
        (
            "llama-bpe",
            llama,
            [],
            "llama3 meta-llama-Llama-3.1-8B-Instruct meta-llama-Llama-3.2-3B-Instruct",
        ),
        ("gpt-2", ["<s>", "</s>"], [], "llama-cpp-rwkv-world tinyllama"),
        (
            "deepseek-v3",
            deepseek,
            [*THINK, "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"],
            "deepseek-ai-DeepSeek-V4",
        ),
    ]
    for style, control, added, names in families:
        tokenizer = small_tokenizer(style, control, added)
        tokens = {"bos_token": control[0], "eos_token": control[1]}
        for name in names.split():
            path = next(
                path for folder in (llama_cpp, trl) if (path := folder / f"{name}.jinja").exists()
            )
            models = [write_folder(out / name, "llama", tokenizer, **tokens)]
            shutil.copy(path, out / name / "chat_template.jinja")
            if style == "deepseek-v3":
                models.append(write_folder(out / "built-in", "deepseek_v4", tokenizer, **tokens))
            reference = PreTrainedTokenizerFast(
                tokenizer_object=tokenizer, chat_template=path.read_text(), **tokens
            )
            yield chats(models, reference, conversations())


def main() -> None:
    suites: dict[str, Callable[[Path], Iterator[Json]]] = {
        "fixtures": fixtures,
        "splitters": splitters,
        "smollm": smollm,
        "world": world,
        "templates": templates,
    }
    suite, out = suites[sys.argv[1]], Path(sys.argv[2])
    out.mkdir(parents=True, exist_ok=True)
    cases = ",\n".join(
        json.dumps(case, ensure_ascii=False, separators=(",", ":")) for case in suite(out)
    )
    (out / "cases.json").write_text(f"[{cases}]\n", encoding="utf-8")


if __name__ == "__main__":
    main()
