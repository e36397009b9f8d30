// Requests to the server, with its key if it asks for one.

export const byId = (id) => document.getElementById(id);

const dialog = byId("key-dialog");
dialog.addEventListener("submit", () => sessionStorage.setItem("key", byId("key").value.trim()));

/** Gets `route`, or posts `body` to it. A refusal is thrown with the server's message. */
export async function call(route, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { "x-api-key": encodeKey(key) } : {};
  const method = body ? "POST" : "GET";
  const response = await fetch(route, { method, headers, body: JSON.stringify(body), signal });
  if (response.status === 401) {
    if (!dialog.open) dialog.showModal();
    await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
    return call(route, body, signal);
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/** A header cannot hold other characters, and no key has them. */
const encodeKey = (key) => key.replace(/[^!-~]/g, "?");

/** The JSON of each server-sent event in a response. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection was lost.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      yield JSON.parse(line.slice("data: ".length));
    }
  }
}
