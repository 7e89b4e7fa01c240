// A value as a tree that loads its parts as they are opened.

import { badge, button, count, h, load, more, plural } from "./dom.js";
import { tensorView } from "./tensors.js";

const INLINE_CHARS = 120, LAST_ITEMS = 20;
const UNITS = { dict: "key", str: "character", bytes: "byte" };
const PLAIN_TYPES = new Set(["str", "int", "float", "bool", "null", "deleted", "unreadable", "tensor"]);

const isText = (value) => value.type === "str" || value.type === "bytes";
const isLong = (value) => isText(value) && (value.text.length > INLINE_CHARS || value.start > 0 || value.text.includes("\n"));
const isNested = (value) => (value.entries && value.size > 0) || value.type === "tensor" || isLong(value);

function inline(value) {
  const text = isText(value) ? `"${value.text.slice(0, INLINE_CHARS)}${value.text.length > INLINE_CHARS ? "…" : ""}"` : value.text;
  return [
    h("bdi.value", { class: value.number ? "number" : value.type === "str" ? "string" : "other" }, text),
    !PLAIN_TYPES.has(value.type) && !value.entries && !isLong(value) && h("span.type", null, value.type),
  ];
}

function parts(value, options, depth) {
  const goOn = (text, start) => more(text, async () => {
    const found = await options.load(value.path, start);
    rest.replaceWith(...[start > value.next && h("div.skipped", null, `${count(start - value.next)} skipped`), parts(found, options, depth)].flat(2).filter(Boolean));
  });
  const rest = value.next !== null && h("span.rest", null,
    goOn(`Show more (${count(value.size - value.next)} left)`, value.next),
    value.type === "list" && value.size - value.next > 100 && goOn("Skip to the end", value.size - LAST_ITEMS));
  if (isText(value)) return [value.text, rest];
  return [value.entries.map((entry) => row(entry.key, entry.value, options, depth + 1)), rest];
}

async function inside(value, options, depth) {
  const missing = value.type === "tensor" ? !value.tensor : value.entries?.length === 0 && value.next !== null;
  return contents(missing ? await options.load(value.path, value.start) : value, options, depth);
}

function contents(value, options, depth) {
  if (value.tensor) return tensorView(value.tensor);
  const skipped = value.start > 0 && h("div.dim.skipped", null, `${plural(value.start, UNITS[value.type] ?? "item")} unchanged`);
  return [skipped, isText(value) ? h("pre.text", null, parts(value, options, depth)) : parts(value, options, depth)];
}

function row(key, value, options, depth) {
  const label = key != null && h("bdi.key", null, key);
  const extras = [
    value.conflict && (options.conflicts ? h("a.badge.warn", { href: options.conflicts }, "conflict →") : badge("conflict", "warn")),
    value.number && options.onPlot && button("Plot", () => options.onPlot(value.path), { class: "plot", "aria-label": `Plot ${value.path}` }),
  ];
  if (!isNested(value)) return h("div.leaf", null, label, inline(value), extras);
  const body = h("div.inside");
  const loaded = value.tensor || isText(value) || value.entries?.length > 0;
  const open = options.opened?.get(value.path) ?? Boolean(loaded && (depth === 0 || (depth === 1 && !key.startsWith("_"))));
  const details = h("details", { open },
    h("summary", { onclick: () => options.opened?.set(value.path, !details.open) },
      label, h("span.preview", null, value.type === "tensor" ? h("span.value", null, value.text) : inline(value)),
      value.type === "tensor" ? h("span.type.when-open", null, value.text) : h("span.type", null, plural(value.size, UNITS[value.type] ?? "item")), extras),
    body);
  if (open && loaded) body.append(h("div", null, contents(value, options, depth)));
  else details.addEventListener("toggle", () => load(body, () => inside(value, options, depth)), { once: true });
  return details;
}

/** `load(path, start)` resolves to a part of the value. `opened` remembers what was opened, from one state to the next. */
export function valueTree(value, options) {
  const bare = options.label === undefined && value.type === "dict" && value.entries.length > 0;
  return h("div.tree", null, bare ? parts(value, options, 0) : row(options.label, value, options, 0));
}
