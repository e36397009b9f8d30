"""Keeps many clients on a server, some hanging up and some sending malformed requests.

It fails on a status of 500 or more, a request that hangs, memory that keeps growing, or a completed
greedy reply that differs from the one that a server without cache or drafts gives alone.
"""

import argparse
import http.client
import json
import random
import socket
import string
import struct
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import mean
from typing import Any

from serving import FIXTURES, Server, log_entries, running

ROUTES = ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat"]
CASES = 600
HANG_SECONDS = 120
# The last fifth of a run may take this many times the memory of the second fifth.
MEMORY_ALLOWANCE = 1.05

Case = tuple[str, Any]


def make_case(draw: random.Random) -> Case:
    """Conversations share one of a few system prompts, so that they meet in the cache."""

    def words(draw: random.Random, most: int) -> str:
        return "".join(draw.choices(string.ascii_lowercase + "  é🙂", k=draw.randint(1, most)))

    messages = [{"role": "system", "content": words(random.Random(draw.randrange(5)), 600)}]
    for role in ["user", "assistant"] * draw.randrange(3) + ["user"]:
        messages.append({"role": role, "content": words(draw, 150)})
    most = draw.randint(1, 80)
    limits = {"max_tokens": most, "max_output_tokens": most, "temperature": 0, "logprobs": True}
    options = {"num_predict": most, "temperature": 0}
    body = {"messages": messages, "input": messages, "options": options} | limits
    return draw.choice(ROUTES), body | {"stream": draw.random() < 0.7}


def essence(value: Any) -> Any:
    """A response without its ids, times and counts of cached tokens."""
    if isinstance(value, list):
        return [essence(item) for item in value]
    if not isinstance(value, dict):
        return value
    varying = ("id", "created", "created_at", "usage", "duration", "cached_count", "number")
    return {key: essence(item) for key, item in value.items() if not key.endswith(varying)}


def read_reply(text: bytes) -> list[Any]:
    lines = (line.removeprefix(b"data: ") for line in text.split(b"\n"))
    events = (essence(json.loads(line)) for line in lines if line.startswith(b"{"))
    return [event for event in events if not is_heartbeat(event)]


def is_heartbeat(event: Any) -> bool:
    is_empty_line = event.get("done") is False and not event["message"]["content"]
    return is_empty_line or event.get("type") in ("ping", "response.in_progress")


def connect(server: Server) -> http.client.HTTPConnection:
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=HANG_SECONDS)


def exchange(server: Server, route: str, body: bytes) -> tuple[int, bytes]:
    with closing(connect(server)) as connection:
        connection.request("POST", route, body)
        response = connection.getresponse()
        return response.status, response.read()


def mangle(body: Any, draw: random.Random) -> bytes:
    text = json.dumps(body).encode()
    at = draw.randrange(len(text))
    odd: Any = draw.choice([None, -1, 1e99, "x", [[]], {}])
    return draw.choice(
        [
            text[:at],
            text[:at] + draw.randbytes(3) + text[at:],
            json.dumps(body | {draw.choice(["messages", "input", "temperature"]): odd}).encode(),
            json.dumps(body | {"messages": [{"role": "user", "content": "x" * 9000}]}).encode(),
            b'{"a":' + b"[" * 5000,
        ]
    )


def hang_up(server: Server, route: str, body: bytes, draw: random.Random) -> None:
    """Leaves within the body, the queue, the prompt or the reply, politely or with a reset."""
    with closing(connect(server)) as connection:
        sent = body[: draw.randrange(len(body))] if draw.random() < 0.2 else body
        connection.request("POST", route, sent, {"content-length": str(len(body))})
        time.sleep(draw.expovariate(2))
        if draw.random() < 0.5:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def fill_token_store(server: Server) -> None:
    """The server keeps 16 MiB of tokenized text. Clients would take a whole run to fill that."""
    draw = random.Random("filling")
    with ThreadPoolExecutor(8) as pool:
        bodies = (make_case(draw)[1] for _ in range(20_000))
        list(pool.map(lambda body: server.post("/v1/messages/count_tokens", body), bodies))


def client(
    server: Server, seed: int, cases: list[tuple[Case, Any]], deadline: float
) -> Counter[str]:
    draw, tally = random.Random(seed), Counter[str]()
    while time.monotonic() < deadline:
        ((route, body), alone), luck = draw.choice(cases), draw.random()
        if luck < 0.25:
            # A new conversation, so that the cache never stops taking in.
            hang_up(server, route, json.dumps(make_case(draw)[1]).encode(), draw)
            tally["hung up"] += 1
        elif luck < 0.4:
            status, text = exchange(server, route, mangle(body, draw))
            assert status < 500, text
            tally[f"malformed, {status}"] += 1
        else:
            status, text = exchange(server, route, json.dumps(body).encode())
            assert status == 200 and read_reply(text) == alone, (body, text, alone)
            tally["completed and equal"] += 1
    return tally


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plait", type=Path, required=True)
    parser.add_argument("--model", type=Path, default=FIXTURES / "qwen3_5")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()

    serve = [args.plait, "serve", args.model, "--port", 0, "--threads", 1]
    with running(*serve, "--no-disk-cache", "--cache-memory", "0B", "--speculate", "off") as alone:
        cases = [
            ((route, body), read_reply(exchange(alone, route, json.dumps(body).encode())[1]))
            for route, body in (
                make_case(random.Random(-seed)) for seed in range(1000, 1000 + CASES)
            )
        ]
    with (
        tempfile.TemporaryDirectory() as cache,
        running(
            *serve, "--cache-dir", cache, "--cache-size", "50MB", "--cache-memory", "20MB"
        ) as server,
        ThreadPoolExecutor(args.clients) as pool,
    ):
        fill_token_store(server)
        deadline = time.monotonic() + args.seconds
        clients = [
            pool.submit(client, server, seed, cases, deadline) for seed in range(args.clients)
        ]
        memory = []
        for _ in range(5):
            samples = []
            for _ in range(10):
                time.sleep(args.seconds / 50)
                samples.append(server.metrics()["process_resident_memory_bytes"] / 1e6)
            memory.append(mean(samples))
        tally = sum((client.result() for client in clients), Counter[str]())
        idle_by = time.monotonic() + HANG_SECONDS
        while any(value for name, value in server.metrics().items() if name.endswith("_replies")):
            assert time.monotonic() < idle_by, "replies go on without clients"
            time.sleep(0.1)
        ends = Counter(entry.get("end") for entry in log_entries(server.log()))
    print("clients:", dict(tally), "\nlog:", dict(ends))
    print("resident MB in each fifth:", ", ".join(f"{size:.1f}" for size in memory))
    if ends["server_error"] or server.process.returncode != 0:
        sys.exit("the server had errors")
    if memory[-1] > memory[1] * MEMORY_ALLOWANCE:
        sys.exit("memory keeps growing")


if __name__ == "__main__":
    main()
