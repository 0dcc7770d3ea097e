// Asks for one answer twice, with speculation and without, and compares text and speed.

import { Refusal, call, events, explain } from "./api.js";
import { $, html, keyed, say } from "./dom.js";
import { lookOfSpeed, whyUndrafted } from "./states.js";

const STREAM = { stream: true, stream_options: { include_usage: true } };

let running = null; // an AbortController
let isModelChosen = false;

export function offerModels(status) {
  const names = status.models.map((model) => model.name);
  keyed($("model"), names, (name) => html("option", { value: name }, name));
  const targets = status.pairings.map((pairing) => status.replicas.find((replica) => replica.id === pairing.target));
  const target = targets.find((replica) => names.includes(replica?.model));
  if (target && !isModelChosen) $("model").value = target.model;
}

$("model").addEventListener("change", () => (isModelChosen = true));
$("prompt").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) $("race-form").requestSubmit();
});
$("race-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  if (running) return running.abort();
  running = new AbortController();
  isModelChosen = true;
  $("start").textContent = "Stop";
  try {
    conclude(...(await race(running.signal)));
  } catch (error) {
    conclude(...(running.signal.aborted ? ["", "Stopped."] : ["bad", `The race failed: ${explain(error)}.`]));
  } finally {
    running = null;
    $("start").textContent = "Race";
  }
});

function conclude(look, text) {
  $("verdict").className = look;
  say($("verdict"), text);
}

async function race(signal) {
  const ask = { model: $("model").value, max_tokens: $("tokens").valueAsNumber, text: $("prompt").value };
  for (const lane of [$("on"), $("off")]) {
    for (const part of lane.querySelectorAll("span, pre")) part.replaceChildren();
    lane.querySelector("progress").value = 0;
  }
  conclude("", "Running with speculation…");
  const on = await runLane($("on"), ask, true, signal);
  const why = on.proposed ? "" : whyUndrafted(await (await call("fleet/status?models=false", signal)).json(), ask.model);
  conclude("", "Running without…");
  const off = await runLane($("off"), ask, false, signal);

  if (on.text !== off.text) {
    const index = [...on.text, ""].findIndex((character, i) => character !== [...off.text][i]);
    return ["bad", `The texts differ from character ${index + 1}.`];
  }
  if (!on.proposed) return ["off", `Nothing was drafted, so both runs were plain decoding. ${why}`];
  const ratio = on.speed && off.speed && on.speed / off.speed;
  const look = lookOfSpeed(ratio);
  const outcome = { gain: "was faster", even: "made little difference", loss: "was slower" }[look];
  const speed = ratio ? `Speculation ${outcome}: ${ratio.toFixed(2)}× the plain speed.` : "The answer was too short to time.";
  const { drafter, copy, target } = on.sources;
  return [look, `${speed} The texts are identical. Of ${drafter + copy + target} tokens, ${drafter} were drafted and ${copy} copied.`];
}

async function runLane(lane, ask, speculation, signal) {
  const [label, bar, answer] = ["span", "progress", "pre"].map((tag) => lane.querySelector(tag));
  const result = { text: "", speed: null, proposed: 0, sources: { drafter: 0, copy: 0, target: 0 } };
  let [first, tokens] = [null, 0];
  for await (const event of events(await send(ask, speculation, signal))) {
    if (event.speculation) result.proposed = event.speculation.drafted + event.speculation.copied;
    const pieces = event.choices[0]?.token_sources ?? [];
    if (!pieces.length) continue;
    for (const { text, source } of pieces) {
      answer.append(source === "target" ? text : html("mark", { class: source }, text));
      result.text += text;
      result.sources[source] += 1;
    }
    tokens += pieces.length;
    first ??= { at: performance.now(), tokens };
    const seconds = (performance.now() - first.at) / 1000;
    if (tokens > first.tokens && seconds > 0) result.speed = (tokens - first.tokens) / seconds;
    label.textContent = result.speed ? `${result.speed.toFixed(1)} tokens/s · ${seconds.toFixed(1)} s` : "";
    bar.value = tokens / ask.max_tokens;
  }
  bar.value = 1;
  return result;
}

/** As a chat, or as plain text for a model that has no chat template. */
async function send({ text, ...fields }, speculation, signal) {
  const cache_salt = `${Math.random()}`; // or a second race would copy the first one's answer
  const body = { ...fields, speculation, cache_salt, temperature: 0, token_sources: true, ...STREAM };
  try {
    return await call("v1/chat/completions", signal, { ...body, messages: [{ role: "user", content: text }] });
  } catch (error) {
    if (!(error instanceof Refusal && error.message.includes("no chat template"))) throw error;
    return call("v1/completions", signal, { ...body, prompt: text });
  }
}
