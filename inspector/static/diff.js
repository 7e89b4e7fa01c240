// How the selected state differs from its parents', or from any other.

import { get } from "./api.js";
import { button, count, empty, failure, h, more, plural, short } from "./dom.js";
import { move } from "./route.js";
import { valueTree } from "./values.js";

const SIGNS = { added: "+", removed: "−", same: " ", gap: " " };

function change({ path, before, after, lines }, diff, flow) {
  const side = (kind, value, state) => h("div.side", { class: kind },
    h("span.sign", { "aria-label": kind }, SIGNS[kind]),
    valueTree(value, { label: null, load: (at, start) => get("state", { flow, state, path: at, start }) }));
  // Of a list that only grew or shrank, the shorter side has nothing of its own to show.
  const telling = (value, other) => value && !(value.entries && value.start === value.size && other?.type === value.type && value.type === "list");
  return h("div.change", null, h("h3", null, h("bdi", null, path)),
    lines ? lines.map((line) => h("div.side", { class: line.kind }, h("span.sign", null, SIGNS[line.kind]), h("pre", null, line.text)))
      : [telling(before, after) && side("removed", before, diff.before), telling(after, before) && side("added", after, diff.after)]);
}

function changes(diff, flow) {
  return [
    diff.items.map((item) => change(item, diff, flow)),
    diff.next !== null && more(`Show more (${count(diff.total - diff.next)} left)`,
      async () => changes(await get("diff", { flow, before: diff.before, after: diff.after, start: diff.next }), flow)),
  ];
}

export async function diffTab({ flow, state = "root", against, detail }) {
  const parents = detail?.node.parents.join("+") || "root", before = against ?? parents;
  const field = h("input", {
    value: against, placeholder: detail ? (detail.node.parents.length > 1 ? "its parents" : "its parent") : "the start",
    id: "against", spellcheck: "false",
    onchange: () => move({ against: field.value.trim().toLowerCase() }),
  });
  const bar = h("div.bar", null, h("label", { for: "against" }, "Changes since"), field,
    against ? button("Reset", () => move({ against: null }))
      : detail && button("Compare others with this", () => move({ against: state.slice(0, 12) }), { title: "Then select another node (m)" }));
  try {
    const diff = await get("diff", { flow, before, after: state });
    if (diff.before === diff.after && against) return [bar, empty("Now select another node", `It will be compared with ${short(diff.before)}.`)];
    if (!diff.total) return [bar, empty("No difference", `This state has the same values as ${short(diff.before)}.`)];
    bar.append(h("span.dim.tools", null, plural(diff.total, "path")));
    return [bar, changes(diff, flow)];
  } catch (error) {
    return [bar, failure(error)];
  }
}
