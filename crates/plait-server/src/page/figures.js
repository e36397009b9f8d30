// The live figures, from the same metrics that Prometheus reads.

import { byId, call } from "./server.js";

const speeds = Array(60).fill(0);
const count = (number) => Math.round(number).toLocaleString("en");

function size(bytes) {
  const power = Math.max(1, Math.min(4, Math.floor(Math.log2(bytes) / 10)));
  const value = bytes / 1024 ** power;
  return `${value.toFixed(value < 10 && bytes ? 1 : 0)} ${" KMGT"[power]}iB`;
}

async function measure() {
  const text = await (await call("metrics")).text();
  const samples = [...text.matchAll(/^plait_(\w+) (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]);
  return { ...Object.fromEntries(samples), seconds: performance.now() / 1000 };
}

function show(now, before) {
  const rate = (name) => Math.max(0, (now[name] - before[name]) / (now.seconds - before.seconds) || 0);
  const writing = rate("generated_tokens_total");
  const hits = now.cached_tokens_total / (now.cached_tokens_total + now.read_tokens_total) || 0;
  const memory = now.weight_bytes + now.state_bytes;
  for (const [id, text] of Object.entries({
    writing: count(writing),
    reading: `${count(rate("read_tokens_total"))} tokens/s`,
    replies: `${now.running_replies} running, ${now.waiting_replies} waiting`,
    "hit-share": `${Math.floor(hits * 100)}%`,
    cached: `${count(now.cached_tokens_total)} tokens`,
    read: `${count(now.read_tokens_total)} tokens`,
    memory: size(memory),
    weights: size(now.weight_bytes),
    checkpoints: `${size(now.checkpoint_bytes)} of ${size(now.checkpoint_budget_bytes)}`,
    context: `${count(now.context_tokens)} tokens`,
  })) {
    byId(id).textContent = text;
  }
  byId("hit-bar").value = hits;
  byId("memory-bar").value = memory / (now.weight_bytes + now.state_budget_bytes);

  speeds.shift();
  speeds.push(writing);
  const top = Math.max(1, ...speeds);
  byId("history").setAttribute("points", speeds.map((speed, x) => `${x},${19 - (18 * speed) / top}`).join(" "));
}

for (let before = null; ; await new Promise((resolve) => setTimeout(resolve, 1000))) {
  if (document.hidden) continue;
  try {
    if (!before) byId("model").textContent = (await (await call("v1/models")).json()).data[0].id;
    const now = await measure();
    show(now, before ?? now);
    before = now;
  } catch {
    before = null;
  }
  byId("status").textContent = before ? "" : "offline";
}
