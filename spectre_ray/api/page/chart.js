// Draws lines over the last few minutes. Where no round ran, a line is faint: it is only the last value.

import { svg } from "./dom.js";

export const WINDOW_S = 300;
const SHORTEST_S = 60;
const GAP_S = 10;
const MARGIN = { left: 38, right: 44, top: 10, bottom: 22 };

/** `samples` have `at` in seconds and `isBusy`. Each of `lines` is [field, class]. */
export function drawChart(element, samples, lines, ticks, format) {
  const { width, height } = element.getBoundingClientRect();
  const now = samples.at(-1).at;
  const span = Math.min(WINDOW_S, SHORTEST_S * Math.max(1, Math.ceil((now - samples[0].at) / SHORTEST_S)));
  const right = width - MARGIN.right;
  const x = (at) => right - ((now - at) / span) * (right - MARGIN.left);
  const y = (value) => height - MARGIN.bottom - (value / ticks.at(-1)) * (height - MARGIN.top - MARGIN.bottom);

  const parts = ticks.flatMap((tick) => [
    svg("line", { x1: MARGIN.left, x2: right, y1: y(tick), y2: y(tick) }),
    svg("text", { x: MARGIN.left - 6, y: y(tick) + 4, "text-anchor": "end" }, format(tick)),
  ]);
  parts.push(
    svg("text", { x: MARGIN.left, y: height - 4 }, `${span / 60} min ago`),
    svg("text", { x: right, y: height - 4, "text-anchor": "end" }, "now"),
  );
  let labelledAt = -Infinity;
  for (const [field, look] of lines) {
    const paths = { busy: "", idle: "" };
    samples.forEach((to, index) => {
      const from = samples[index - 1];
      if (from?.[field] == null || to[field] == null || to.at - from.at > GAP_S) return;
      paths[to.isBusy ? "busy" : "idle"] += `M${x(from.at)} ${y(from[field])}L${x(to.at)} ${y(to[field])}`;
    });
    parts.push(...Object.entries(paths).map(([state, d]) => svg("path", { d, class: `${look} ${state}` })));
    const last = samples.at(-1)[field];
    if (last == null) continue;
    labelledAt = Math.abs(y(last) - labelledAt) < 13 ? labelledAt + 13 : y(last);
    parts.push(
      svg("circle", { cx: right, cy: y(last), r: 3.5, class: look }),
      svg("text", { x: right + 8, y: labelledAt + 4, class: `last ${look}` }, format(last)),
    );
  }
  element.setAttribute("aria-label", lines.map(([field]) => `${field} ${format(samples.at(-1)[field])}`).join(", "));
  element.replaceChildren(...parts);
}
