// A branch's conflicts, side by side. Choosing a side writes a signed node.

import { get, poll, post } from "./api.js";
import { ago, badge, button, count, empty, failure, h, more, notice, plural, put, short } from "./dom.js";
import { flags } from "./graph.js";
import { link } from "./route.js";
import { valueTree } from "./values.js";

const ORIGINS = { user: "a user", agent: "an agent", tool: "a tool", untrusted: "an untrusted source" };

export function conflictsView(main, { overview, parameters: { flow, branch = "main" }, signal }) {
  const [outcome, list, summary] = [h("div"), h("div", { "aria-busy": "true" }), h("p.dim")];
  const nodeLink = (node) => h("a.id", { href: link("flow", { flow, branch, node: node.id.slice(0, 12) }) }, short(node.id));
  const signer = overview.role === "device" ? "this device's key" : "the fleet's key";
  const reaches = overview.role === "device" ? (overview.live ? "It is on its way to the fleet." : "It reaches the fleet when this device next syncs.")
    : "Devices that follow this flow receive it when they sync.";

  function card(conflict, state) {
    const name = `choice-${conflict.path}`, problem = h("div");
    const choice = (value, ...label) => h("label.choice", null, h("input", { type: "radio", name, value, required: true }), label);
    const typed = h("input.typed", {
      placeholder: 'JSON, such as "text", 12 or {"a": 1}', "aria-label": "Another value, as JSON", spellcheck: "false",
      onfocus: () => (form.elements[name].value = "value"),
    });
    const submit = h("button.primary", null, "Resolve");

    async function resolve(event) {
      event.preventDefault();
      const picked = form.elements[name].value;
      try {
        if (picked === "value") JSON.parse(typed.value);
      } catch {
        return put(problem, notice("bad", "That is not JSON. Put text in double quotes."));
      }
      // What was typed is sent as it is: JavaScript would turn 1.0 into 1, and round long integers.
      const chosen = picked === "value" ? `"value": ${typed.value}` : picked === "delete" ? '"delete": true' : `"take": ${picked}`;
      submit.disabled = true;
      try {
        const node = await post("resolutions", `${JSON.stringify({ flow, branch, ...form.read, path: conflict.path }).slice(0, -1)}, ${chosen}}`);
        put(outcome, notice("good", "Resolved in node ", nodeLink(node), ": ", h("code", null, node.summary), `. ${reaches}`));
      } catch (error) {
        put(error.status === 409 ? outcome : problem, notice("bad", error.message));
        submit.disabled = false;
      }
      refresh();
    }

    const sides = conflict.candidates.map(({ node, value }, index) => h("div.candidate", { onclick: (event) => event.target.closest("a, button, summary") || (form.elements[name].value = index) },
      h("header", null, choice(index, h("bdi.name", null, node.author)), flags(node),
        index === 0 && badge("shown for now", null, "Readers get this value until the conflict is resolved")),
      valueTree(value, { load: (path, start) => get("conflicts/value", { flow, state, conflict: conflict.path, candidate: index, path, start }) }),
      h("footer.dim", null, nodeLink(node), node.time && ago(node.time), node.origin && h("span", null, `from ${ORIGINS[node.origin]}`))));
    const form = h("form.card.conflict", { onsubmit: resolve, "aria-label": `Conflict at ${conflict.path}` },
      h("header", null, h("h2", null, h("bdi.mono", null, conflict.path)), h("span.dim", null, plural(sides.length, "concurrent value"))),
      h("div.sides", null, sides), problem,
      h("footer", null, choice("value", "Another value"), typed, choice("delete", "Delete the key"), submit));
    return form;
  }

  // A card outlives the polls for as long as its conflict is the same, so that a half-made choice is not lost.
  let known = new Map();
  function cards(page, kept) {
    const made = page.items.map((conflict) => {
      const key = JSON.stringify(conflict), form = kept.get(key) ?? card(conflict, page.state);
      known.set(key, Object.assign(form, { read: { state: page.state, revision: page.revision } }));
      return form;
    });
    return [...made, page.next !== null && more(`Show more (${count(page.total - page.next)} left)`,
      async () => cards(await get("conflicts", { flow, branch, start: page.next }), known))].filter(Boolean);
  }

  const refresh = poll(signal, () => get("conflicts", { flow, branch }), (page) => {
    const kept = known;
    known = new Map();
    const wanted = cards(page, kept), focused = document.activeElement;
    list.removeAttribute("aria-busy");
    put(summary, page.total > 0 && `${plural(page.total, "open conflict")} on ${branch}. Resolving one writes a node signed with ${signer}; history keeps every side.`);
    put(list, page.total ? wanted : h("div.card", null, empty("No open conflicts", h("a", { href: link("flow", { flow, branch }) }, "Back to the graph"))));
    if (list.contains(focused)) focused.focus({ preventScroll: true });
  }, (error) => put(list, failure(error)));

  put(main, h("div.page", null, h("h1", null, "Conflicts in ", h("bdi", null, flow)), summary, outcome, list));
}
