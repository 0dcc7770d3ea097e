// Draws the fleet: drafters on the left, targets on the right, and a row for each pairing between.

import { $, count, fixed, html, keyed, percent, svg, times } from "./dom.js";

const ROW_PX = 116;
const MOST_SHOWN = 40;
const FILTER_FROM = 12;

export const keyOf = (pairing) => JSON.stringify([pairing.target, pairing.drafter]);

export function drawFleet(status, selected, select) {
  $("filter").hidden = status.replicas.length + status.models.length < FILTER_FROM && !$("filter").value;
  const wanted = $("filter").value.toLowerCase();
  const matches = (...names) => names.some((name) => name.toLowerCase().includes(wanted));

  const replicas = new Map(status.replicas.map((replica) => [replica.id, replica]));
  const paired = new Set(status.pairings.flatMap((each) => [each.target, each.drafter]));
  const pairings = status.pairings.filter(
    (each) => replicas.has(each.drafter) && matches(each.target, each.drafter),
  );
  const alone = status.replicas.filter((each) => !paired.has(each.id) && matches(each.id));
  const absent = status.models.filter((each) => (!each.running || each.starting) && matches(each.name));

  drawGraph(pairings.slice(0, MOST_SHOWN), replicas, selected, select);
  $("others").replaceChildren(
    ...alone.slice(0, MOST_SHOWN).map((each) => replicaCard(each, "alone")),
    ...absent.slice(0, MOST_SHOWN).map(absentCard),
  );
  const hidden = [pairings, alone, absent].reduce((sum, list) => sum + Math.max(0, list.length - MOST_SHOWN), 0);
  const note = pairings.length ? "" : wanted ? "No pairing matches." : "No replica drafts for another just now.";
  $("graph-note").textContent = hidden ? `${count(hidden)} more are not shown: filter by name.` : note;
}

function drawGraph(pairings, replicas, selected, select) {
  const drafters = rowsOf(pairings, "drafter");
  const targets = rowsOf(pairings, "target");
  const rows = Math.max(pairings.length, ...[...drafters.values(), ...targets.values()].map((row) => row + 1));
  const place = (element, row) => {
    element.style.top = `${(row + 0.5) * ROW_PX}px`;
    return element;
  };
  $("ends").hidden = !rows;
  $("graph").style.height = `${rows * ROW_PX}px`;
  $("nodes").replaceChildren(
    ...[...drafters].map(([id, row]) => place(replicaCard(replicas.get(id), "drafter"), row)),
    ...[...targets].map(([id, row]) => place(replicaCard(replicas.get(id), "target"), row)),
  );

  $("wires").setAttribute("viewBox", `0 -0.5 100 ${rows || 1}`);
  $("wires").replaceChildren(
    ...pairings.map((pairing, row) => {
      const [from, to] = [drafters.get(pairing.drafter), targets.get(pairing.target)];
      const d = `M0 ${from} C12 ${from} 10 ${row} 22 ${row} H78 C90 ${row} 88 ${to} 100 ${to}`;
      return svg("path", { d, class: `${lookOf(pairing)} ${pairing.sessions ? "working" : ""}` });
    }),
  );

  const buttons = keyed($("edges"), pairings.map(keyOf), (key) => {
    const button = html("button", { type: "button" });
    button.addEventListener("click", () => select(key));
    return button;
  });
  pairings.forEach((pairing, row) => {
    const button = place(buttons[row], row);
    const look = lookOf(pairing);
    const mode = { tripped: "breaker open", ready: "ready" }[look] ?? pairing.mode;
    const figures = pairing.drafted ? `L ${fixed(pairing.accepted_length)} · ${times(pairing.speed_up)}` : "no drafts yet";
    button.className = `edge ${look}`;
    button.setAttribute("aria-pressed", keyOf(pairing) === selected);
    button.setAttribute("aria-label", `${pairing.drafter} drafts for ${pairing.target}: ${mode}, ${figures}`);
    button.replaceChildren(html("b", {}, mode), html("span", {}, figures));
  });
}

/** Each replica sits level with the middle of its pairings, or as near as there is room. */
function rowsOf(pairings, end) {
  const groups = Map.groupBy(pairings.keys(), (row) => pairings[row][end]);
  const middles = [...groups].map(([id, rows]) => [id, rows.reduce((a, b) => a + b) / rows.length]);
  let last = -1;
  return new Map(middles.sort((a, b) => a[1] - b[1]).map(([id, row]) => [id, (last = Math.max(row, last + 1))]));
}

function lookOf(pairing) {
  if (pairing.breaker === "open") return "tripped";
  return Object.values(pairing.rounds).some(Boolean) ? pairing.mode : "ready";
}

function replicaCard(replica, role) {
  const requests = `${replica.running} running` + (replica.waiting ? `, ${replica.waiting} waiting` : "");
  const withheld = replica.withheld_reason && `It does not lend: it ${replica.withheld_reason}.`;
  return html(
    "article",
    { class: `card ${role} ${replica.running || replica.draft_sessions ? "busy" : ""}`, title: replica.id },
    html("h3", {}, html("bdi", {}, replica.model), html("small", {}, replica.id.slice(replica.model.length))),
    html("p", {}, `${requests} · ${replica.device}` + (role === "target" ? ` · ${replica.policy}` : "")),
    role === "drafter" ? gauge("Lent", replica.load.lent_share) : gauge("Busy", replica.load.busy_share),
    gauge("KV", replica.kv_blocks_used / replica.kv_blocks),
    role === "alone" && html("p", { class: "reason" }, sentence(replica.unpaired_reason), " ", withheld),
  );
}

function absentCard(model) {
  const asleep = model.state === "asleep";
  return html(
    "article",
    { class: "card absent" },
    html("h3", {}, html("bdi", {}, model.name)),
    html("p", {}, asleep ? "Asleep. A request or a busy target wakes it." : `${model.starting || 1} starting`),
  );
}

function gauge(name, share) {
  const bar = html("progress", { value: Math.min(share || 0, 1), "aria-label": name });
  return html("div", { class: "gauge" }, html("span", {}, name), bar, html("span", {}, percent(Math.min(share, 1))));
}

export const sentence = (text) => (text ? `${text[0].toUpperCase()}${text.slice(1)}.` : "");
