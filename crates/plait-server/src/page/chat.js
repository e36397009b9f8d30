// The conversation.

import { MarkdownView } from "./markdown.js";
import { byId, call, events } from "./server.js";

const [log, scroller, input] = ["messages", "scroller", "message"].map(byId);
let messages = [];
/** Stops the reply that is being written, if there is one. */
let controller = null;

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (controller || !input.value.trim()) return;
  ask(input.value);
  input.value = "";
});
input.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
});
byId("stop").addEventListener("click", () => controller?.abort());
byId("clear").addEventListener("click", () => {
  controller?.abort();
  messages = [];
  log.replaceChildren();
  input.focus();
});
for (const element of document.querySelectorAll("[data-address]")) {
  element.textContent = location.origin + element.dataset.address;
}

// Follow the reply, unless the reader has scrolled up.
let follows = true;
let lastTop = 0;
scroller.addEventListener("scroll", () => {
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 24;
  follows = isAtEnd || (follows && scroller.scrollTop >= lastTop);
  lastTop = scroller.scrollTop;
});
new ResizeObserver(() => follows && scroller.scrollTo(0, scroller.scrollHeight)).observe(log);

async function ask(text) {
  const history = messages;
  const question = document.createElement("article");
  question.className = "user verbatim";
  question.textContent = text;
  const reply = new Reply();
  log.append(question, reply.element);
  follows = true;
  history.push({ role: "user", content: text });

  setController(new AbortController());
  try {
    const response = await call("v1/chat/completions", request(history), controller.signal);
    for await (const chunk of events(response)) reply.add(chunk);
    reply.end(reply.summary());
  } catch (error) {
    const wasStopped = error.name === "AbortError";
    reply.end(wasStopped ? "Stopped" : error.message, !wasStopped);
  }
  if (reply.content.text || reply.reasoning) {
    history.push({ role: "assistant", content: reply.content.text, reasoning_content: reply.reasoning });
  } else {
    // A message without a reply is no part of the conversation, and can be sent again.
    history.pop();
    if (history === messages) input.value ||= text;
  }
  setController(null);
}

function request(history) {
  const [instructions, temperature, effort] = ["instructions", "temperature", "effort"].map((id) => byId(id).value);
  return {
    messages: instructions.trim() ? [{ role: "system", content: instructions }, ...history] : history,
    temperature: temperature === "" ? null : Number(temperature),
    reasoning_effort: effort || null,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function setController(next) {
  controller = next;
  byId("send").hidden = Boolean(next);
  byId("stop").hidden = !next;
  input.focus();
}

class Reply {
  element = byId("reply").content.firstElementChild.cloneNode(true);
  content = new MarkdownView(this.element.querySelector(".content"));
  reasoning = "";
  #fold = this.element.querySelector(".reasoning");
  #asked = performance.now();
  #firstToken;
  #usage;
  #isCut = false;

  constructor() {
    this.element.ariaBusy = "true";
  }

  add({ choices, usage, error }) {
    if (error) throw new Error(error.message);
    this.#usage = usage;
    const { delta = {}, finish_reason } = choices[0] ?? {};
    this.#isCut ||= finish_reason === "length";
    if (delta.reasoning_content || delta.content) this.#firstToken ??= performance.now();
    if (delta.reasoning_content) {
      this.reasoning += delta.reasoning_content;
      this.#fold.hidden = false;
      this.#fold.lastElementChild.append(delta.reasoning_content);
    }
    if (delta.content) {
      if (!this.content.text) this.#endReasoning();
      this.content.append(delta.content);
    }
  }

  #endReasoning() {
    const seconds = (performance.now() - this.#firstToken) / 1000;
    this.#fold.firstElementChild.textContent = `Thought for ${seconds.toFixed(1)} s`;
  }

  summary() {
    const { completion_tokens, prompt_tokens, prompt_tokens_details } = this.#usage;
    const firstToken = this.#firstToken ?? performance.now();
    const speed = (completion_tokens - 1) / ((performance.now() - firstToken) / 1000);
    return [
      this.#isCut && "The context is full",
      `${completion_tokens} tokens`,
      completion_tokens > 2 && Number.isFinite(speed) && `${speed.toFixed(1)} tokens/s`,
      `first after ${((firstToken - this.#asked) / 1000).toFixed(2)} s`,
      `${prompt_tokens_details.cached_tokens} of ${prompt_tokens} prompt tokens cached`,
    ].filter(Boolean).join(" · ");
  }

  end(note, isError = false) {
    if (!this.content.text) this.#endReasoning();
    const footer = this.element.querySelector("footer");
    footer.textContent = note;
    footer.classList.toggle("error", isError);
    this.element.ariaBusy = "false";
  }
}
