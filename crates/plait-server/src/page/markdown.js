// Shows Markdown as it grows. The server parses it, and text only ever becomes text nodes.

import { call } from "./server.js";

const PAUSE_MILLISECONDS = 80;

export class MarkdownView {
  text = "";
  #shown = "";
  #isBusy = false;

  constructor(element) {
    this.element = element;
  }

  async append(text) {
    this.text += text;
    if (this.#isBusy) return;
    this.#isBusy = true;
    while (this.#shown !== this.text) {
      this.#shown = this.text;
      this.#show(await outline(this.#shown));
      await new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));
    }
    this.#isBusy = false;
  }

  /** Blocks that have not changed stay, and so does a selection in them. */
  #show(steps) {
    const blocks = [...build(steps).childNodes];
    const old = [...this.element.childNodes];
    let kept = 0;
    while (old[kept]?.isEqualNode(blocks[kept] ?? null)) kept += 1;
    old.slice(kept).forEach((block) => block.remove());
    this.element.append(...blocks.slice(kept));
  }
}

async function outline(text) {
  try {
    return await (await call("page/markdown", { text })).json();
  } catch {
    // What the model wrote stays readable when the server is gone.
    return [["p", { class: "verbatim" }], text, null];
  }
}

function build(steps) {
  const root = document.createDocumentFragment();
  let parent = root;
  for (const step of steps) {
    if (step === null) {
      parent = parent.parentNode;
    } else if (typeof step === "string") {
      parent.append(step);
    } else {
      const [tag, attributes = {}] = step;
      parent = parent.appendChild(document.createElement(tag));
      Object.entries(attributes).forEach(([name, value]) => parent.setAttribute(name, value));
    }
  }
  return root;
}
