// Builds elements. Every string becomes a text node, so no name or answer can be markup.

export const $ = (id) => document.getElementById(id);

export const html = (tag, ...rest) => fill(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function fill(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.filter(Boolean));
  return element;
}

/** Leaves a live region alone unless it has news, or a screen reader would repeat it. */
export function say(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Gives `parent` one child for each key, and keeps those it has, with their focus. */
export function keyed(parent, keys, create) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  for (const [key, child] of old) if (!keys.includes(key)) child.remove();
  return keys.map((key, index) => {
    const child = old.get(key) ?? create(key);
    child.dataset.key = key;
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index]);
    return child;
  });
}

export const sentence = (text) => (text ? `${text[0].toUpperCase()}${text.slice(1)}.` : "");

export const term = (name, value, remark, look = "") =>
  html("div", {}, html("dt", {}, name), html("dd", { class: look }, value, remark && html("small", {}, remark)));

const unlessNull = (format) => (value) => (Number.isFinite(value) ? format(value) : "–");
export const fixed = unlessNull((value) => value.toFixed(2));
export const times = unlessNull((value) => `${value.toFixed(value < 1.2 && !Number.isInteger(value) ? 2 : 1)}×`);
export const percent = unlessNull((value) => `${Math.round(100 * value)}%`);
export const millis = unlessNull((value) => `${(1000 * value).toFixed(value < 0.1 ? 1 : 0)} ms`);
export const money = unlessNull((value) =>
  value.toLocaleString("en", { maximumFractionDigits: 2, maximumSignificantDigits: 2, roundingPriority: "morePrecision" }),
);
export const count = (value) => value.toLocaleString("en");
export const some = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export function duration(seconds) {
  const [unit, size] = Math.abs(seconds) >= 5400 ? ["h", 3600] : Math.abs(seconds) >= 90 ? ["min", 60] : ["s", 1];
  return `${(seconds / size).toFixed(1)} ${unit}`;
}

export function ago(seconds) {
  if (seconds < 60) return `${Math.round(seconds)} s ago`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min ago` : `${Math.round(seconds / 3600)} h ago`;
}
