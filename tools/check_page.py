"""Checks the chat page in headless Chromium, against dictated replies, and takes screenshots."""

import argparse
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from playwright.sync_api import expect, sync_playwright

from serving import Server, running

KEY = "sesame"
MARKDOWN = """## Why a plait holds

Each strand is **trapped** by the other two, so none can slip. In code, one step is a `swap`:

```rust
fn plait(strands: &mut [char; 3], step: usize) {
    let outer = if step % 2 == 0 { 0 } else { 2 };
    strands.swap(1, outer);
}
```

1. Cross the left strand over the middle.
2. Cross the right strand over the middle.
   - Keep the tension *even*.

| Strands | Name | Steps to repeat |
| --- | --- | --- |
| 3 | Plain | 6 |
| 4 | Round | 8 |

> More is on [the braid group](https://example.test/braids).
"""
HOSTILE = """<img src=x onerror="document.title='broken'"> <script>document.title='broken'</script>

[click](javascript:document.title='broken') ![picture](https://example.test/a.png) <b>bold</b>"""
SCRIPT = [
    ("plait hold", f"A short answer will do, with an example.\n</think>\n\n{MARKDOWN}<|im_end|>"),
    ("<img", f"<i>Hm.</i>\n</think>\n\n{HOSTILE}<|im_end|>"),
    ("Never stop", "Very well.\n</think>\n\n" + "It goes on, and on. " * 30_000),
    ("Still there", "Yes.\n</think>\n\nStill here.<|im_end|>"),
]


def send(page: Any, text: str) -> Any:
    """Sends a message, and gives its reply."""
    replies = page.locator(".assistant")
    index = replies.count()
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return replies.nth(index)


def check(page: Any, server: Server, screenshots: Path) -> None:
    def photograph(name: str) -> None:
        page.screenshot(path=screenshots / f"{name}.png")

    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    photograph("key")
    page.keyboard.press("Enter")
    expect(page.locator("#context")).to_have_text("262,144 tokens")
    photograph("empty")

    reply = send(page, "Why does a plait hold together?")
    expect(reply.locator("footer")).to_contain_text("0 of ")
    expect(reply.locator("blockquote a")).to_have_attribute("href", "https://example.test/braids")
    expect(reply.locator("pre")).to_contain_text("strands: &mut [char; 3]")
    expect(reply.locator("ol > li > ul em")).to_have_text("even")
    expect(reply.locator("td")).to_have_count(9)
    expect(reply.get_by_text("A short answer")).to_be_hidden()
    reply.locator("summary").click()
    expect(reply.get_by_text("A short answer")).to_be_visible()
    expect(page.locator("#read")).not_to_have_text("0 tokens")
    photograph("reply")
    page.emulate_media(color_scheme="dark")
    page.get_by_text("Settings").click()
    photograph("dark")
    page.get_by_text("Settings").click()
    page.emulate_media(color_scheme="light")

    reply = send(page, HOSTILE)
    expect(reply.locator(".content")).to_contain_text("<b>bold</b>")
    expect(reply.locator(".content")).to_contain_text("<script>document.title")
    expect(reply.locator("footer")).to_contain_text(re.compile(r" [1-9]\d* of \d+ prompt"))
    assert page.locator(".user").last.text_content() == HOSTILE
    assert page.locator("#messages :is(img, script, b, i, [href^=javascript])").count() == 0
    assert page.title() == "plait"

    reply = send(page, "Never stop.")
    expect(reply.locator(".content")).to_contain_text("It goes on, and on.")
    expect(page.locator("#replies")).to_have_text("1 running, 0 waiting")
    expect(page.locator("#writing")).not_to_have_text("0")
    photograph("streaming")
    page.get_by_role("button", name="Stop").click()
    expect(reply.locator("footer")).to_have_text("Stopped")
    expect(page.locator("#replies")).to_have_text("0 running, 0 waiting")
    assert "end=client_left" in server.log()
    reply = send(page, "Still there?")
    expect(reply.locator(".content")).to_have_text("Still here.")
    expect(reply.locator("footer")).to_be_in_viewport()
    expect(page.locator("#hit-share")).not_to_have_text("0%")

    page.get_by_role("button", name="New chat").click()
    page.set_viewport_size({"width": 390, "height": 780})
    expect(send(page, "Why does a plait hold together?").locator("blockquote a")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    photograph("narrow")

    server.process.terminate()
    expect(page.locator("#status")).to_have_text("offline")
    expect(send(page, "Anyone?").locator("footer.error")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("Anyone?")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripted", type=Path, required=True, help="the example's binary")
    parser.add_argument("--screenshots", type=Path, required=True, help="a folder for them")
    parser.add_argument("--chromium", default=shutil.which("chromium") or "chromium")
    parser.add_argument("model", type=Path, help="Qwen's, from graft_vocabulary.py")
    args = parser.parse_args()

    expect.set_options(timeout=30_000)
    with tempfile.NamedTemporaryFile("w") as script, sync_playwright() as playwright:
        json.dump(SCRIPT, script)
        script.flush()
        environment = os.environ | {"PLAIT_API_KEY": KEY}
        with running(args.scripted, args.model, script.name, env=environment) as server:
            # The browser can look up no name, as on a machine without a network.
            offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"]
            browser = playwright.chromium.launch(executable_path=args.chromium, args=offline)
            page = browser.new_page(viewport={"width": 1200, "height": 860})
            errors: list[Any] = []
            requests: list[str] = []
            page.on("pageerror", lambda error: errors.append(error))
            page.on("request", lambda request: requests.append(request.url))
            check(page, server, args.screenshots)
            assert not errors, errors
            assert all(url.startswith(f"{server.url}/") for url in requests), requests
    print(f"ok: the page, with screenshots in {args.screenshots}")


if __name__ == "__main__":
    main()
