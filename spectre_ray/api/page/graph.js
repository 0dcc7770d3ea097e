// Draws the fleet: drafters on the left, targets on the right, and a row for each pairing between.

import { $, count, fixed, html, keyed, percent, sentence, svg, times } from "./dom.js";
import { isDrafting, stateOf } from "./states.js";

const GAP_PX = 14;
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
    (each) => replicas.has(each.drafter) && replicas.has(each.target) && matches(each.target, each.drafter),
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
  const states = pairings.map((each) => stateOf(each, replicas.get(each.target)));
  const place = (element, row) => {
    element.style.top = `${(100 * (row + 0.5)) / rows}%`;
    return element;
  };
  $("ends").hidden = !rows;
  $("nodes").replaceChildren(
    ...[...drafters].map(([id, row]) => place(replicaCard(replicas.get(id), "drafter"), row)),
    ...[...targets].map(([id, row]) => place(replicaCard(replicas.get(id), "target"), row)),
  );
  // Names wrap and are never cut, since two may differ anywhere. So the tallest card sets the rows.
  const tallest = Math.max(0, ...[...$("nodes").children].map((card) => card.offsetHeight));
  $("graph").style.height = `${rows * (tallest + GAP_PX)}px`;

  $("wires").setAttribute("viewBox", `0 -0.5 100 ${rows || 1}`);
  $("wires").replaceChildren(
    ...pairings.flatMap((pairing, row) => {
      const [from, to] = [drafters.get(pairing.drafter), targets.get(pairing.target)];
      const d = `M0 ${from} C12 ${from} 10 ${row} 22 ${row} H78 C90 ${row} 88 ${to} 100 ${to}`;
      const look = `${states[row].look} ${pairing.sessions ? "working" : ""}`;
      const strokes = pairing.through_text ? [`${look} doubled`, "hollow"] : [look];
      return strokes.map((each) => svg("path", { d, class: each }));
    }),
  );

  const buttons = keyed($("edges"), pairings.map(keyOf), (key) => {
    const button = html("button", { type: "button" });
    button.addEventListener("click", () => select(key));
    return button;
  });
  pairings.forEach((pairing, row) => {
    const button = place(buttons[row], row);
    const { label, look } = states[row];
    const lately = `L\u00a0${fixed(pairing.accepted_length)} · ${times(pairing.speed_up)}`;
    const figures = isDrafting(pairing) ? lately : pairing.drafted ? "no drafts now" : "no drafts yet";
    const way = pairing.through_text && "through text";
    button.className = `edge ${look}`;
    button.setAttribute("aria-pressed", keyOf(pairing) === selected);
    button.setAttribute("aria-label", `${pairing.drafter} drafts for ${pairing.target}: ${[label, figures, way].filter(Boolean).join(", ")}`);
    button.replaceChildren(html("b", {}, label), html("span", {}, figures), ...(way ? [badge(way)] : []));
  });
}

/** Each replica sits level with the middle of its pairings, or as near as there is room. */
function rowsOf(pairings, end) {
  const groups = Map.groupBy(pairings.keys(), (row) => pairings[row][end]);
  const middles = [...groups].map(([id, rows]) => [id, rows.reduce((a, b) => a + b) / rows.length]);
  let last = -1;
  return new Map(middles.sort((a, b) => a[1] - b[1]).map(([id, row]) => [id, (last = Math.max(row, last + 1))]));
}

const badge = (text, title = "") => html("span", { class: "badge", title }, text);

function replicaCard(replica, role) {
  const requests = `${replica.running} running` + (replica.waiting ? `, ${replica.waiting} waiting` : "");
  const withheld = replica.withheld_reason && `It does not lend: it ${replica.withheld_reason}.`;
  return html(
    "article",
    { class: `card ${role} ${replica.running || replica.draft_sessions ? "busy" : ""}`, title: replica.id },
    html("h3", {}, html("bdi", {}, replica.model), " ", html("small", {}, replica.id.slice(replica.model.length))),
    replica.paused && badge(role === "drafter" ? "paused, still lends" : "paused", "Its own requests are decoded plainly"),
    replica.withheld_reason === "is cordoned" && badge("cordoned", "It does not lend"),
    html("p", {}, `${requests} · ${replica.device === "outside" ? "outside the fleet" : replica.device}` + (role === "target" ? ` · ${replica.policy}` : "")),
    role === "drafter" ? gauge("Lent", replica.load.lent_share) : gauge("Busy", replica.load.busy_share),
    replica.kv_blocks > 0 && gauge("KV", replica.kv_blocks_used / replica.kv_blocks),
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
