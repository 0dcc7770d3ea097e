// Calls the fleet. Paths are relative, so the page works under any route prefix.

const KEY = "spectre-ray key";

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));
export const setKey = (key) => sessionStorage.setItem(KEY, key.trim());

export class Refusal extends Error {
  constructor(status, error) {
    super(error?.message ?? `the fleet is not ready, and may be starting or stopping (HTTP ${status})`);
    this.status = status;
  }
}

/** In plain words. Anything but a refusal is the browser's account of a broken connection. */
export function explain(error) {
  if (error instanceof Refusal) return error.message;
  if (error.name === "TimeoutError") return "the fleet is not answering: it may be overloaded or restarting";
  return "the fleet cannot be reached: it may have stopped or be restarting, or your tunnel may have closed";
}

export async function call(path, signal, body) {
  const headers = hasKey() ? { Authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  const post = body && {
    method: "POST",
    body: JSON.stringify(body),
    headers: { ...headers, "Content-Type": "application/json" },
  };
  const response = await fetch(path, { signal, headers, cache: "no-store", ...post });
  if (response.ok) return response;
  throw new Refusal(response.status, (await response.json().catch(() => null))?.error);
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part; !(part = await reader.read()).done; ) {
    const blocks = (pending + part.value).split("\n\n");
    pending = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(500, event.error);
      yield event;
    }
  }
  throw new Error("the stream was cut off");
}
