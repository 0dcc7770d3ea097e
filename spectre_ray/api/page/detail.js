// One pairing in full, with the history that this page has seen of it.

import { WINDOW_S, drawChart } from "./chart.js";
import { $, count, fixed, html, millis, percent, term, times } from "./dom.js";
import { keyOf, sentence } from "./graph.js";

let histories = new Map();

export function remember(pairings, at) {
  histories = new Map(
    pairings.map((pairing) => {
      const samples = (histories.get(keyOf(pairing)) ?? []).filter((each) => each.at > at - WINDOW_S);
      const rounds = Object.values(pairing.rounds).reduce((a, b) => a + b);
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
  const off = pairing.off_reason ? ` The last round had no draft: ${pairing.off_reason}.` : "";
  const text = pairing.through_text ? " Their vocabularies differ, so drafts go through text." : "";
  $("why").textContent = `${sentence(pairing.reason)} Over ${pairing.transport.toUpperCase()}.${text}${off}`;

  const samples = histories.get(keyOf(pairing));
  drawChart($("rollbacks"), samples, [["rollback_ratio", "r"], ["r_star", "r-star"]], [0, 0.5, 1], fixed);
  const top = Math.max(2, Math.ceil(Math.max(...samples.map((each) => each.speed_up ?? 0))));
  const ticks = top <= 5 ? [...Array(top + 1).keys()] : [0, 1, top];
  drawChart($("speed-ups"), samples, [["speed_up", "gain"]], ticks, times);

  const { ordinary, parallel, off: unused } = pairing.rounds;
  $("figures").replaceChildren(
    term("Accepted length, L", fixed(pairing.accepted_length)),
    term("Draft length", fixed(pairing.draft_length)),
    term("Drafts accepted", percent(pairing.accepted / pairing.drafted)),
    term("Target pass", millis(pairing.pass_s)),
    term("Draft step", millis(pairing.draft_step_s)),
    term("Ordinary / parallel / off", [ordinary, parallel, unused].map(count).join(" / ")),
    term("Missed deadlines", count(pairing.missed_deadlines)),
    term("Breaker", pairing.breaker),
  );
}
