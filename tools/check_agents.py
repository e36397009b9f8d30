"""Runs the real Claude Code, Codex and OpenCode against plait.

Each does a task with two tool calls, with replies that the `scripted` example dictates, and every
request must find all of the one before it in the cache. Then `plait launch` runs it on a model that
only says "Done". An agent gets an empty environment, a new home folder, and a network namespace
that has nothing but loopback. Without such a namespace, nothing is run.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from serving import log_entries

TASK = "Copy the word in word.txt to copy.txt, in capitals."
WORD = "marmalade-7141"
COMMANDS = ["cat word.txt", "tr a-z A-Z < word.txt | tee copy.txt"]
ANSWER = "The word is copied."

# The new process namespace ends whatever an agent leaves running.
ISOLATE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ONLY_LOOPBACK = 'ip link set lo up && [ "$(ip -o link | wc -l)" = 1 ] && exec "$@"'

# The user's own settings, which point elsewhere. They must neither count nor change.
ELSEWHERE = "http://127.0.0.1:9"
OWN_SETTINGS = {
    ".claude/settings.json": json.dumps({"model": "own", "env": {"ANTHROPIC_BASE_URL": ELSEWHERE}}),
    ".codex/config.toml": 'model = "own"\nmodel_provider = "own"\n'
    f'[model_providers.own]\nname = "own"\nbase_url = "{ELSEWHERE}"\n',
    ".config/opencode/opencode.json": json.dumps(
        {"$schema": "https://opencode.ai/config.json", "model": "own/own"}
    ),
}


@dataclass
class Agent:
    name: str
    # Its program, within node_modules.
    program: str
    arguments: list[str]
    # Its shell tool, the argument that has the command, and any others.
    tool: str
    command: str
    more: dict[str, Any] = field(default_factory=dict)


AGENTS = [
    Agent(
        "claude",
        "@anthropic-ai/claude-code-linux-x64/claude",
        ["--print", TASK, "--permission-mode", "acceptEdits", "--allowedTools", "Bash"],
        "Bash",
        "command",
    ),
    Agent(
        "codex",
        ".bin/codex",
        ["exec", "--skip-git-repo-check", "--sandbox", "workspace-write", TASK],
        "exec_command",
        "cmd",
    ),
    Agent(
        "opencode",
        "opencode-linux-x64/bin/opencode",
        ["run", TASK],
        "bash",
        "command",
        {"description": "Works on the word"},
    ),
    Agent("opencode", "@opencode/cli-linux-x64/bin/opencode", ["run", TASK], "shell", "command"),
]


def script(agent: Agent, is_gemma: bool) -> list[tuple[str, str]]:
    """Cues and their replies. The first is for requests without tools, such as for a title."""

    def call(command: str) -> str:
        arguments = ({agent.command: command} | agent.more).items()
        if is_gemma:
            spelled = ",".join(f'{key}:<|"|>{value}<|"|>' for key, value in arguments)
            return f"<|tool_call>call:{agent.tool}{{{spelled}}}<tool_call|><|tool_response>"
        spelled = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments)
        return f"<tool_call>\n<function={agent.tool}>\n{spelled}</function>\n</tool_call><|im_end|>"

    thought = "<|channel>thought\nSo.\n<channel|>" if is_gemma else "So.\n</think>\n\n"
    end = "<turn|>" if is_gemma else "<|im_end|>"
    return [
        ("", f"{thought}A word{end}"),
        ("<|tool>" if is_gemma else "<tools>", f"{thought}I will look.\n\n{call(COMMANDS[0])}"),
        (WORD, thought + call(COMMANDS[1])),
        (WORD.upper(), thought + ANSWER + end),
    ]


def isolated(folder: Path, agent: Agent, modules: Path, *command: object) -> tuple[str, str]:
    """Runs a command that starts the agent, and gives its output and its errors."""
    for name in ("home", "bin", "tmp", "work"):
        (folder / name).mkdir(exist_ok=True)
    (folder / "work/word.txt").write_text(WORD)
    for name, program in [(agent.name, modules / agent.program), ("node", shutil.which("node"))]:
        (folder / "bin" / name).symlink_to(str(program))
    path = f"{folder / 'bin'}:/usr/sbin:/usr/bin:/sbin:/bin"
    result = subprocess.run(
        [*ISOLATE, "sh", "-c", ONLY_LOOPBACK, "sh", *map(str, command), *agent.arguments],
        env={"HOME": str(folder / "home"), "TMPDIR": str(folder / "tmp"), "PATH": path},
        cwd=folder / "work",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=180,
        check=False,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout, result.stderr


def check_task(folder: Path, agent: Agent, model: Path, args: argparse.Namespace) -> str:
    replies = folder / "script.json"
    replies.write_text(json.dumps(script(agent, "gemma" in model.name)))
    output, log = isolated(folder, agent, args.modules, args.scripted, model, replies, agent.name)
    assert ANSWER in output, output + log
    assert (folder / "work/copy.txt").read_text() == WORD.upper()

    entries = log_entries(log)
    cues = [entry for entry in entries if entry.get("cue", "0") != "0"]
    assert [cue["cue"] for cue in cues] == ["1", "2", "3"], log
    by_size = {entry.get("prompt"): entry for entry in entries if "cached" in entry}
    requests = [by_size[cue["prompt"]] for cue in cues]
    for earlier, later in pairwise(requests):
        # A reply's last token is never read, so it is in no checkpoint.
        assert int(later["cached"]) >= int(earlier["prompt"]) + int(earlier["generated"]) - 1, log
    return ", ".join(f"{request['cached']} of {request['prompt']}" for request in requests)


def check_launch(folder: Path, agent: Agent, model: Path, args: argparse.Namespace) -> None:
    launch = [args.plait, "launch", agent.name, model, "--threads", 1, "--no-disk-cache", "--"]
    own = {folder / "home" / name: text for name, text in OWN_SETTINGS.items()}
    for file, text in own.items():
        file.parent.mkdir(parents=True)
        file.write_text(text)
    output, log = isolated(folder, agent, args.modules, *launch)
    assert "Done" in output, output + log
    assert {file: file.read_text() for file in own} == own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)

    def path(text: str) -> Path:
        return Path(text).resolve()

    parser.add_argument("--plait", type=path, required=True)
    parser.add_argument("--scripted", type=path, required=True, help="the example's binary")
    parser.add_argument("--modules", type=path, required=True, help="the agents' node_modules")
    parser.add_argument("--only", default="", help="part of the path of an agent's program")
    parser.add_argument("models", type=path, nargs="+", help="from graft_vocabulary.py")
    args = parser.parse_args()

    if subprocess.run([*ISOLATE, "sh", "-c", ONLY_LOOPBACK, "sh", "true"], check=False).returncode:
        sys.exit("cannot make a network namespace with only loopback, so no agent was run")
    for agent in (agent for agent in AGENTS if args.only in agent.program):
        for model in args.models:
            with tempfile.TemporaryDirectory() as folder:
                cached = check_task(Path(folder), agent, model, args)
            print(f"ok: {agent.program} on {model.stem}, with {cached} tokens cached", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            check_launch(Path(folder), agent, args.models[0], args)
        print(f"ok: {agent.program} through plait launch", flush=True)


if __name__ == "__main__":
    main()
