"""Times `plait serve`: one stream, eight chats, or a long prompt that is cached.

The model should have a real vocabulary and template; see graft_vocabulary.py.
"""

import argparse
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

from serving import Server, log_entries, running

CHAT = "/v1/chat/completions"


def serve(args: argparse.Namespace, cache: str) -> Any:
    flags = ["--threads", args.threads, "--speculate", args.speculate]
    flags += ["--port", 0, "--cache-dir", args.cache_dir or cache]
    return running(args.plait, "serve", args.model, *flags)


def stream(server: Server, route: str, body: Any) -> tuple[list[float], Any, str]:
    """The seconds after which each piece of a reply arrived, its usage, and its text."""
    body = body | {"stream": True, "stream_options": {"include_usage": True}, "temperature": 0}
    started, times, usage, text = time.perf_counter(), [], None, ""
    with server.open(route, body) as response:
        for line in (line for line in response if line.startswith(b"data: {")):
            chunk = json.loads(line[6:])
            usage = chunk.get("usage") or usage
            for delta in (choice["delta"] for choice in chunk["choices"]):
                if piece := delta.get("content") or delta.get("reasoning_content"):
                    times.append(time.perf_counter() - started)
                    text += piece
    return times, usage, text


def one_stream(args: argparse.Namespace) -> None:
    """Alternates between the two, since a machine's speed drifts."""
    tokens = 128
    bench = [args.plait, "bench", args.model, "--threads", args.threads, "--prompt", 0, "--json"]
    bench += ["--generate", tokens, "--depth", 16, "--repetitions", 1]
    pairs = []
    with tempfile.TemporaryDirectory() as cache, serve(args, cache) as server:
        for index in range(args.rounds):
            # The server is still hashing its weights, or saving the last reply's states.
            time.sleep(0.5)
            output = subprocess.check_output(list(map(str, bench)), stderr=subprocess.DEVNULL)
            bare = json.loads(output)["decode_tps"]
            messages = [{"role": "user", "content": f"Tell me about {index}."}]
            times, usage, _ = stream(server, CHAT, {"messages": messages, "max_tokens": tokens + 1})
            served = (usage["completion_tokens"] - 1) / (times[-1] - times[0])
            pairs.append((served, bare))
            print(f"bench {bare:.1f}, served {served:.1f} tokens/s", flush=True)
    print(f"median ratio {median(served / bare for served, bare in pairs):.3f}")


def chats(args: argparse.Namespace) -> None:
    """Eight chats of two turns start together, on a new server."""
    words = args.text.read_text().split()
    system = {"role": "system", "content": " ".join(words[: args.system_words])}

    def chat(server: Server, index: int) -> list[Any]:
        messages, usages = [system], []
        for turn in range(2):
            start = 5000 + 100 * index + 50 * turn
            messages.append({"role": "user", "content": " ".join(words[start : start + 20])})
            body = {"messages": messages, "max_tokens": 64}
            body |= {"chat_template_kwargs": {"enable_thinking": False}}
            _, usage, text = stream(server, CHAT, body)
            messages.append({"role": "assistant", "content": text})
            usages.append(usage)
        return usages

    with tempfile.TemporaryDirectory() as cache:
        if args.llama_server:
            flags = ["--port", 18080, "-t", args.threads, "-np", 8, "-c", 16384, "-fa", "on"]
            started = running(
                args.llama_server, "-m", args.model, *flags, *args.llama_flags.split()
            )
        else:
            started = serve(args, cache)
        with started as server, ThreadPoolExecutor(8) as pool:
            if args.warm:
                server.post(
                    CHAT,
                    {"messages": [system, {"role": "user", "content": "Hello."}], "max_tokens": 1},
                )
            before = time.perf_counter()
            usages = sum(pool.map(chat, [server] * 8, range(8)), [])
            seconds = time.perf_counter() - before
    prompt, generated = (
        sum(usage[key] for usage in usages) for key in ("prompt_tokens", "completion_tokens")
    )
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    print(
        f"{generated / seconds:.1f} tokens/s: {generated} generated in {seconds:.1f} s, "
        f"{cached} of {prompt} prompt tokens cached"
    )


def cached_prompt(args: argparse.Namespace) -> None:
    """An agent's conversation, with tools, calls and results. Reading it once takes long."""
    words = args.text.read_text().split() * 4
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    functions = [
        {
            "name": f"read{index}",
            "description": " ".join(words[index * 80 :][:80]),
            "parameters": parameters,
        }
        for index in range(20)
    ]
    messages: list[Any] = [{"role": "system", "content": " ".join(words[2000:3000])}]
    messages.append({"role": "user", "content": "Read the files."})
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": messages, "tools": tools}
    with (
        tempfile.TemporaryDirectory() as cache,
        serve(args, cache) as server,
    ):
        for turn in range(args.turns):
            function = {"name": "read0", "arguments": json.dumps({"path": f"file{turn}.txt"})}
            call = {"id": f"call{turn}", "type": "function", "function": function}
            messages.append(
                {"role": "assistant", "content": "I will read on.", "tool_calls": [call]}
            )
            result = " ".join(words[3000 + 600 * turn :][:600])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
        stream(server, CHAT, body | {"max_tokens": 1})
        for _ in range(args.rounds):
            times, usage, _ = stream(server, CHAT, body | {"max_tokens": 9})
            entry = log_entries(server.log())[-1]
            step = (times[-1] - times[0]) / (usage["completion_tokens"] - 1)
            print(
                f"{entry['cached']} of {entry['prompt']} tokens cached: first after "
                f"{times[0] * 1e3:.0f} ms, with {entry['prepare_ms']} ms to prepare; "
                f"a step takes {step * 1e3:.0f} ms",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {"stream": one_stream, "chats": chats, "cached": cached_prompt}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model", type=Path)
    parser.add_argument("--plait", type=Path, default="plait")
    parser.add_argument("--threads", type=int, default=2)
    # Random weights soon repeat themselves, which would flatter speculation.
    parser.add_argument("--speculate", default="off")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--text", type=Path, help="English text, for chats and cached")
    parser.add_argument("--llama-server", type=Path, help="chats: time this in place of plait")
    parser.add_argument("--llama-flags", default="", help="chats: further flags for it")
    parser.add_argument("--system-words", type=int, default=400, help="chats: the system prompt")
    parser.add_argument("--warm", action="store_true", help="chats: read the system prompt first")
    parser.add_argument("--turns", type=int, default=120, help="cached: the number of tool calls")
    parser.add_argument("--cache-dir", type=Path, help="cached: keeps the work for another run")
    args = parser.parse_args()
    measures[args.measure](args)


if __name__ == "__main__":
    main()
