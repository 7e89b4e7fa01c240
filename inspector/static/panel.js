// The selected node, or a branch's present, in tabs.

import { download, get } from "./api.js";
import { diffTab } from "./diff.js";
import { badge, button, copy, count, dateTime, empty, h, load, more, notice, plural, put, section, short, toast } from "./dom.js";
import { flags } from "./graph.js";
import { contextTab, memoryTab, stepCard } from "./memory.js";
import { plot } from "./plot.js";
import { here, link, move } from "./route.js";
import { valueTree } from "./values.js";

export const TABS = [["node", "Node"], ["state", "State"], ["diff", "Diff"], ["memory", "Memory"], ["context", "Context"]];

const nodeLink = (id) => (id === "root" ? "the start" : h("a.id", { href: here({ node: id.slice(0, 12) }) }, short(id)));
const facts = (...rows) => h("dl.facts", null, rows.filter(Boolean).map(([name, ...value]) => [h("dt", null, name), h("dd", null, value)]));

function signatureFact({ status, certified, detail, signed_node }, node) {
  if (status !== "valid") return [badge("✕ Invalid", "bad"), h("span.bad", null, detail)];
  return [
    certified ? badge("✓ Verified", "good") : badge("Valid, not certified", "warn"),
    h("span.dim", null, detail, signed_node !== node.id && [", through its successor ", nodeLink(signed_node)]),
  ];
}

function records(page, { flow, state }) {
  const path = `nodes/${state}`;
  return [
    page.items.map((record) => h("div.record", null,
      badge(record.kind),
      record.value
        ? valueTree(record.value, { label: record.path, load: (at, start) => get(`${path}/value`, { flow, record: record.number, path: at, start }) })
        : h("div.tree", null, h("bdi.key", null, record.path)))),
    page.next !== null && more(`Show more (${count(page.total - page.next)} left)`,
      async () => records(await get(`${path}/records`, { flow, start: page.next }), { flow, state })),
  ];
}

function nodeTab(place) {
  const { node, signature, tool, steps, meta, records: written } = place.detail;
  const wrote = records(written, place);
  return [
    node.problem && notice("bad", node.problem),
    node.set_aside ? notice("bad", "Its author's key was revoked, so this node is set aside: it is stored, and part of no branch until the device is readmitted.")
      : node.revoked && notice("bad", "Its author's key was revoked, and the revocation does not cover this node. It counts because a member built on it."),
    node.undone && notice(null, "A rewind has abandoned this step. Its state can still be read."),
    node.erased > 0 && notice("warn", `${plural(node.erased, "record")} of this node ${node.erased === 1 ? "was" : "were"} erased. The signature still covers what is left.`),
    node.skipped.map((reason) => notice("warn", "Every replica skips ", reason)),
    facts(
      ["Author", h("bdi.name", null, node.author), h("code.dim", { title: node.author_key }, node.author_key.slice(0, 12))],
      ["Signature", signatureFact(signature, node)],
      node.time && ["Time", dateTime(node.time), h("span.dim", null, "by the author's clock")],
      node.origin && ["Origin", node.origin, node.non_deterministic && badge("non-deterministic")],
      ["Generation", count(node.generation), h("span.dim", null, "on ", h("bdi", null, node.branch))],
      [node.parents.length > 1 ? "Parents" : "Parent", node.parents.length ? node.parents.map(nodeLink) : h("span.dim", null, "none")],
      node.target && ["Restores", node.target.split("+").map(nodeLink)],
      tool && ["Tool call", h("code", null, tool.name), tool.status && badge(tool.status, { ok: "good", error: "bad" }[tool.status]),
        Number(tool.duration_s) >= 0 && h("span.dim", null, `${(tool.duration_s * 1000).toLocaleString("en-US", { maximumSignificantDigits: 3 })} ms`)]),
    steps.length > 0 && section("Added to the memory", steps.map((step) => stepCard(step, true))),
    written.total > 0 && (steps.length ? h("details.block", null, h("summary", null, plural(written.total, "record")), wrote) : section("Records", wrote)),
    meta && section("Metadata", valueTree(meta, { load: (path, start) => get(`nodes/${node.id}/value`, { flow: place.flow, path, start }) })),
  ];
}

async function stateTab({ flow, branch, state, plot: plotted, detail }, opened) {
  const read = (path, start) => get("state", { flow, branch, state, path, start });
  const [value, chart] = await Promise.all([read(), plotted && plot(flow, plotted, detail?.node)]);
  return [
    chart,
    value.size ? valueTree(value, { load: read, opened, onPlot: (path) => move({ plot: path }), conflicts: link("conflicts", { flow, branch: detail?.node.branch ?? branch }) })
      : empty("No variables", "This state is empty."),
  ];
}

export class Panel {
  #flow; #key; #version; #opened = new Map(); #busy = false; #waiting;
  #head = h("header");
  #tabs = h("nav.tabs", { "aria-label": "Views of the state" });
  #body = h("div.body");
  element = h("section.panel", { "aria-label": "Details" }, this.#head, this.#tabs, this.#body);

  constructor(flow) {
    this.#flow = flow;
  }

  /** One load at a time: while a key is held down, the nodes in between are passed over. */
  async show(...given) {
    this.#waiting = given;
    if (this.#busy) return;
    this.#busy = true;
    while (this.#waiting) {
      const next = this.#waiting;
      this.#waiting = undefined;
      await this.#show(...next);
    }
    this.#busy = false;
  }

  async #show(parameters, branch, { version, revision }) {
    const asked = TABS.some(([tab]) => tab === parameters.tab) ? parameters.tab : "node";
    const tab = asked === "node" && !parameters.node ? "state" : asked;
    const place = { ...parameters, flow: this.#flow, fold: null, state: branch?.state };
    const key = JSON.stringify({ ...place, state: null, tab }), moved = key !== this.#key;
    put(this.#tabs, TABS.map(([name, title]) => (name !== "node" || parameters.node) &&
      h("a", { href: here({ tab: name }), "aria-current": String(name === tab) }, title)));
    if (!moved && version === this.#version) return;
    const before = moved ? undefined : this.#body.about;
    this.#key = key;
    this.#version = version;
    const make = async () => {
      if (parameters.node) {
        place.detail = await get(`nodes/${encodeURIComponent(parameters.node)}`, { flow: this.#flow }).catch((error) => {
          put(this.#head, h("h2", null, "Node ", h("code", null, parameters.node.slice(0, 12))));
          throw error;
        });
        place.state = place.detail.node.id;
      }
      // A node changes only by an erasure or a rewind, so what the reader has opened and typed usually stays.
      const about = (this.#body.about = JSON.stringify(place.detail ? [place.detail, revision] : version));
      if (about === before) return;
      this.#drawHead(place);
      return { node: nodeTab, state: stateTab, diff: diffTab, memory: memoryTab, context: contextTab }[tab](place, this.#opened);
    };
    if (!moved && this.#body.contains(document.activeElement) && document.activeElement.matches("input")) return (this.#version = undefined);
    const scrolled = this.#body.scrollTop, sameTab = this.#body.dataset.tab === tab;
    await load(this.#body, make);
    this.#body.dataset.tab = tab;
    this.#body.scrollTop = !moved || (sameTab && tab === "state") ? scrolled : tab === "memory" ? this.#body.scrollHeight : 0;
  }

  #drawHead({ flow, branch: name, state, detail }) {
    const node = detail?.node;
    const save = () => download("snapshot", { flow, branch: name, state }, `${flow.replace(/[^\w-]+/g, "-")}-${(state ?? "root").slice(0, 8)}.fsb`)
      .catch((error) => toast(error.message, "bad"));
    put(this.#head,
      h("h2", null, !node ? "Present" : node.kind === "update" ? (node.parents.length > 1 ? "Merging step" : "Step") : node.kind[0].toUpperCase() + node.kind.slice(1),
        state && button(short(state).slice(0, 26), () => copy(state, "the id"), { class: ["id", "quiet"], title: "Copy the full id" })),
      node?.checkpoint && badge("checkpoint", "accent"),
      node && flags(node),
      h("div.tools", null,
        button("Copy link", () => copy(location.href, "the link")),
        button("Snapshot", save, { title: "Download this state with the signed nodes that prove it" })));
  }
}
