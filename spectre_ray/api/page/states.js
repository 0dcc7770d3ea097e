// Says in a word what a pairing is doing, and in a sentence why a model is not being drafted for.

import { sentence } from "./dom.js";

const IDLE_S = 10;
const EVEN = 0.05; // a speed-up this near to 1 is within the noise

export const lookOfSpeed = (ratio) => (ratio && ratio < 1 - EVEN ? "loss" : ratio > 1 + EVEN ? "gain" : "even");

export const isDrafting = (pairing) => pairing.breaker !== "open" && pairing.idle_s !== null && pairing.idle_s < IDLE_S;

/** Its label, and the class that colours it. */
export function stateOf(pairing, target) {
  if (pairing.breaker === "open") return { label: "breaker open", look: "tripped" };
  if (!isDrafting(pairing) && !target.running) return { label: pairing.idle_s === null ? "ready" : "idle", look: "ready" };
  if (!isDrafting(pairing)) return { label: "off", look: "off" };
  const isLoss = lookOfSpeed(pairing.speed_up) === "loss";
  return isLoss ? { label: "slower", look: "loss" } : { label: pairing.mode, look: pairing.mode };
}

export function whyUndrafted(status, model) {
  const replicas = status.replicas.filter((each) => each.model === model);
  const pairings = status.pairings.filter((each) => replicas.some(({ id }) => id === each.target));
  if (replicas.some((each) => each.paused)) return "Speculation is paused: “spectre resume” brings it back.";
  const lender = status.pairings.find((each) => replicas.some(({ id }) => id === each.drafter));
  const unused = pairings.find((each) => each.off_reason);
  if (unused) return `Drafting was off, as ${unused.off_reason}.`;
  if (pairings.length) return "Its drafter was not ready in time. Try more tokens.";
  if (lender) return "This model is lent as a drafter, and a drafter does not borrow.";
  return sentence(replicas.find((each) => each.unpaired_reason)?.unpaired_reason ?? "it has no drafter");
}
