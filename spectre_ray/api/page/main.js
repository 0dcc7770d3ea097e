// Polls the fleet's status while the page is visible, and hands it to each part.

import { call, explain, hasKey, setKey } from "./api.js";
import { drawDetail, remember } from "./detail.js";
import { $, ago, count, html, keyed, percent, say, sentence, some, term, times } from "./dom.js";
import { drawFleet, keyOf } from "./graph.js";
import { offerModels } from "./race.js";
import { drawSavings, netSaving } from "./savings.js";
import { isDrafting, lookOfSpeed } from "./states.js";

const PERIOD_MS = 4000;
const MODELS_PERIOD_MS = 32000;
const TIMEOUT_MS = 8000;
const THEME = "spectre-ray theme";

let status = null;
let heardAt = 0;
let countedAt = 0;
let selected = null;
let timer = null;

async function poll() {
  clearTimeout(timer);
  if (document.hidden) return;
  try {
    status = await read();
    heardAt = Date.now();
    remember(status.pairings, heardAt / 1000);
    setLink("live", "Live", pauses(status.overrides));
  } catch (error) {
    if (error.status === 401 || error.status === 403) return askForKey(error.status === 403);
    countedAt = 0; // it may come back as another fleet
    const age = status ? ` What is shown is from ${new Date(heardAt).toLocaleTimeString()}.` : "";
    setLink("lost", "Disconnected", `${sentence(explain(error))}${age} This page keeps trying.`);
  }
  clearTimeout(timer);
  timer = setTimeout(poll, PERIOD_MS);
  draw();
}

/** The models are dear to count, so they are asked for only now and then, or after a decision. */
async function read() {
  const get = async (path) => (await call(path, AbortSignal.timeout(TIMEOUT_MS))).json();
  if (Date.now() < countedAt + MODELS_PERIOD_MS) {
    const brief = await get("fleet/status?models=false");
    if (brief.decisions[0]?.number === status.decisions[0]?.number) return { ...brief, models: status.models };
  }
  const whole = await get("fleet/status");
  countedAt = Date.now();
  return whole;
}

function pauses({ paused, paused_models }) {
  const whom = paused ? "the whole fleet" : paused_models.join(", ");
  return whom && `Speculation is paused for ${whom}. “spectre resume” brings it back.`;
}

function setLink(state, label, trouble) {
  document.body.dataset.link = state;
  say($("link"), label);
  say($("trouble"), trouble);
  $("trouble").hidden = !trouble;
}

function askForKey(isLimited) {
  const refusal = isLimited ? "That key is limited to some models." : "The fleet refused that key.";
  setLink("locked", "Locked", hasKey() ? refusal : "This fleet needs an API key: any that may use all its models.");
  $("key-form").hidden = false;
  $("key").focus();
}

function draw() {
  document.querySelector("main").hidden = !status;
  if (!status) return;
  drawLinks(status);
  const preferences = [(each) => keyOf(each) === selected, (each) => each.breaker === "open", (each) => each.drafted, Boolean];
  const pairing = preferences.flatMap((isPreferred) => status.pairings.filter(isPreferred))[0];
  drawEmulated(status.replicas);
  drawSummary(status);
  drawFleet(status, pairing && keyOf(pairing), (key) => {
    selected = key;
    draw();
  });
  drawDetail(pairing);
  drawSavings(status.savings);
  drawDecisions(status.decisions);
  offerModels(status);
}

function drawLinks({ dashboard_port, savings, replicas }) {
  $("dashboard").hidden = !dashboard_port;
  $("dashboard").href = `http://${location.hostname}:${dashboard_port}`;
  $("hint").hidden = savings.week.lines.length > 0 || replicas.some((each) => each.totals.rounds);
}

function drawEmulated(replicas) {
  const models = new Set(replicas.filter((each) => each.device === "emulated").map((each) => each.model));
  const names = replicas.every((each) => models.has(each.model)) ? "all that are running" : [...models].join(", ");
  say($("emulated"), `These models are emulated, so their text is scripted and their speed is modelled: ${names}.`);
  $("emulated").hidden = !models.size;
}

function drawSummary({ replicas, pairings, models, savings }) {
  const sum = (list, field) => list.reduce((total, each) => total + each[field], 0);
  const measured = pairings.filter((each) => each.speed_up && isDrafting(each));
  const gains = [...new Map(measured.map((each) => [each.target, each])).values()];
  const speedUp = sum(gains, "speed_up") / gains.length;
  const asleep = models.filter((model) => model.state === "asleep").length;
  $("summary").replaceChildren(
    term("Speed-up", times(speedUp), gains.length ? "mean of targets, estimated" : "no drafts just now", lookOfSpeed(speedUp)),
    netSaving(savings),
    term("Drafts accepted", percent(sum(pairings, "accepted") / sum(pairings, "drafted")), `${count(sum(pairings, "accepted"))} tokens`),
    term("Requests", count(sum(replicas, "running")), `running, ${count(sum(replicas, "waiting"))} waiting`),
    term("Pairings", count(pairings.length), `among ${some(replicas.length, "replica")}` + (asleep ? `, ${some(asleep, "model")} asleep` : "")),
  );
}

function drawDecisions(decisions) {
  const byKey = new Map(decisions.map((each) => [`${each.number} ${each.subject}`, each]));
  const items = keyed($("decisions"), [...byKey.keys()], (key) => {
    const { kind, subject, reason } = byKey.get(key);
    return html("li", { class: kind }, html("time"), html("b", {}, subject), html("p", {}, reason));
  });
  items.forEach((item, index) => (item.firstChild.textContent = ago(decisions[index].age_s)));
}

function setTheme(theme) {
  document.documentElement.dataset.theme = theme;
  $("theme").textContent = theme === "dark" ? "Light" : "Dark";
  $("theme").setAttribute("aria-label", `${$("theme").textContent} theme`);
}

$("theme").addEventListener("click", () => {
  setTheme(document.documentElement.dataset.theme === "dark" ? "light" : "dark");
  localStorage.setItem(THEME, document.documentElement.dataset.theme);
});
$("change-key").addEventListener("click", () => {
  $("key-form").hidden = !$("key-form").hidden;
  $("key").focus();
});
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value);
  $("key-form").reset();
  $("key-form").hidden = true;
  poll();
});
$("filter").addEventListener("input", draw);
$("period").addEventListener("change", draw);
addEventListener("resize", draw);
document.addEventListener("visibilitychange", poll);

setTheme(localStorage.getItem(THEME) ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light"));
poll();
