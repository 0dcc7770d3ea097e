// The ledger: what drafts have saved their targets over a period, less what they cost the drafters.

import { $, duration, html, money, term } from "./dom.js";

const PERIODS_S = { hour: 3600, day: 86400, week: 604800 };
const MOST_SHOWN = 40;

const lookOf = (amount) => (amount < 0 ? "loss" : amount > 0 ? "gain" : "");

export function netSaving(savings) {
  const period = $("period").value;
  const { net_s, net_money, lines } = savings[period];
  const kind = lines.some((each) => each.emulated) ? "emulated" : "estimated";
  const copying = lines.some((each) => each.drafter === null) ? ", with copying" : "";
  const remark = (net_money === null ? kind : `${money(net_money)} in money, ${kind}`) + copying;
  const name = `Net ${net_s < 0 ? "loss" : "saving"}, last ${period}`;
  return term(name, lines.length ? duration(Math.abs(net_s)) : "–", remark, lookOf(net_s));
}

export function drawSavings(savings) {
  const period = $("period").value;
  const { lines, covers_s } = savings[period];
  const largest = lines.toSorted((a, b) => Math.abs(b.net_s) - Math.abs(a.net_s)).slice(0, MOST_SHOWN);
  $("ledger").hidden = !lines.length;
  $("ledger").tBodies[0].replaceChildren(...largest.map(row));
  const notes = [
    !lines.length && "Nothing was drafted in this period.",
    lines.length > MOST_SHOWN && `These are the largest ${MOST_SHOWN} of ${lines.length}.`,
    covers_s < PERIODS_S[period] && `The router has been counting for ${duration(covers_s)}.`,
    lines.some((each) => each.net_money === null) && "To see money, give both models a price in gpu_prices.",
  ];
  $("savings-note").textContent = notes.filter(Boolean).join(" ");
}

function row(line) {
  const cell = (amount, format) => html("td", { class: lookOf(amount) }, format(amount));
  return html(
    "tr",
    {},
    html("th", { scope: "row" }, line.drafter === null ? "Copying" : html("bdi", {}, line.drafter), " → ", html("bdi", {}, line.model), line.emulated ? " (emulated)" : ""),
    cell(line.saved_s, duration),
    html("td", {}, duration(line.drafter_s)),
    cell(line.net_s, duration),
    cell(line.net_money, money),
  );
}
