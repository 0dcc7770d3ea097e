// One pairing in full, with the history that this page has seen of it.

import { WINDOW_S, drawChart } from "./chart.js";
import { $, ago, count, fixed, html, millis, percent, sentence, term, times } from "./dom.js";
import { keyOf } from "./graph.js";
import { isDrafting, lookOfSpeed } from "./states.js";

let histories = new Map();

export function remember(pairings, at) {
  histories = new Map(
    pairings.map((pairing) => {
      const rounds = Object.values(pairing.rounds).reduce((a, b) => a + b);
      const known = histories.get(keyOf(pairing)) ?? [];
      const isNewLease = rounds < known.at(-1)?.rounds;
      const samples = isNewLease ? [] : known.filter((each) => each.at > at - WINDOW_S);
      const { rollback_ratio, r_star, speed_up } = pairing;
      samples.push({ at, rounds, isBusy: rounds > samples.at(-1)?.rounds, rollback_ratio, r_star, speed_up });
      return [keyOf(pairing), samples];
    }),
  );
}

export function drawDetail(pairing) {
  $("detail").hidden = !pairing;
  if (!pairing) return;
  $("detail-title").replaceChildren(
    html("bdi", {}, pairing.drafter), html("span", {}, " drafts for "), html("bdi", {}, pairing.target),
  );
  const isStale = pairing.idle_s !== null && !isDrafting(pairing);
  $("why").textContent = sentence(pairing.reason) + (isStale ? ` These figures are from its last draft, ${ago(pairing.idle_s)}.` : "");
  $("through-text").hidden = !pairing.through_text;
  $("warning").textContent = warning(pairing);
  $("warning").className = pairing.breaker === "open" ? "tripped" : "off";

  const samples = histories.get(keyOf(pairing));
  drawChart($("rollbacks"), samples, [["rollback_ratio", "r"], ["r_star", "r-star"]], [0, 0.5, 1], fixed);
  const top = Math.max(2, Math.ceil(Math.max(...samples.map((each) => each.speed_up ?? 0))));
  const ticks = top <= 5 ? [...Array(top + 1).keys()] : [0, 1, top];
  drawChart($("speed-ups"), samples, [["speed_up", lookOfSpeed(pairing.speed_up)]], ticks, times);

  const { ordinary, parallel, off: unused } = pairing.rounds;
  $("figures").replaceChildren(
    term("Accepted length, L", fixed(pairing.accepted_length)),
    term("Draft length", fixed(pairing.draft_length)),
    term("Drafts accepted", percent(pairing.accepted / pairing.drafted)),
    term("Target pass", millis(pairing.pass_s)),
    term("Draft step", millis(pairing.draft_step_s)),
    term("Time between passes", percent(pairing.wait_share)),
    term("Ordinary / parallel / off", [ordinary, parallel, unused].map(count).join(" / ")),
    term("Missed deadlines", count(pairing.missed_deadlines)),
    term("Breaker", pairing.breaker),
    term("Drafts travel", `${pairing.through_text ? "as text" : "as tokens"}, over ${pairing.transport.toUpperCase()}`),
  );
}

function warning({ breaker, breaker_cause, off_reason }) {
  if (breaker === "open") return `The breaker is open: ${breaker_cause}. The target decodes without this drafter for a while, and then tries it again.`;
  if (breaker === "probing") return `The drafter is on trial, and one more miss reopens the breaker. Before, ${breaker_cause}.`;
  return off_reason ? `The last round left the drafter alone, as ${off_reason}.` : "";
}
