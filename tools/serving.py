"""What the scripts that check a server share."""

import json
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Server:
    url: str
    process: subprocess.Popen[bytes]
    log_file: Path

    def log(self) -> str:
        return self.log_file.read_text()

    def open(self, route: str, body: Any = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        headers = {"content-type": "application/json"}
        return OPENER.open(urllib.request.Request(self.url + route, data, headers))

    def post(self, route: str, body: Any) -> Any:
        with self.open(route, body) as response:
            return json.load(response)

    def metrics(self) -> dict[str, float]:
        with self.open("/metrics") as response:
            samples = re.findall(r"^([^#]\S*) (\S+)$", response.read().decode(), re.MULTILINE)
        return {name: float(value) for name, value in samples}


@contextmanager
def running(*command: object, env: dict[str, str] | None = None) -> Iterator[Server]:
    """Starts a server that prints where it listens, and stops it afterwards."""
    words = [str(word) for word in command]
    with tempfile.NamedTemporaryFile() as output:
        log = Path(output.name)
        process = subprocess.Popen(
            words, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env
        )
        try:
            while not (found := re.search(r"listening on (http://\S+)\n", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(words)} failed:\n{log.read_text()[-2000:]}")
                time.sleep(0.05)
            yield Server(found[1], process, log)
        finally:
            process.terminate()
            process.communicate()


def log_entries(log: str) -> list[dict[str, str]]:
    """The fields of each line of a log that has any."""
    entries = (dict(re.findall(r'(\w+)=("[^"]*"|\S+)', line)) for line in log.splitlines())
    return [entry for entry in entries if entry]
