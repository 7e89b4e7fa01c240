// One flow: its graph on the left, and the selected node or the present on the right.

import { get, poll } from "./api.js";
import { badge, button, count, empty, failure, h, laneColour, plural, put, short, toast } from "./dom.js";
import { Graph, legend } from "./graph.js";
import { Panel, TABS } from "./panel.js";
import { forgetPlot } from "./plot.js";
import { current, here, link, move, onKeys } from "./route.js";

const NAMED_LANES = 10;

function laneList(lanes, branches) {
  return [
    lanes.slice(0, NAMED_LANES).map((lane, number) => h("span.lane", { style: laneColour(number), title: plural(lane.nodes, "node") },
      h("bdi", null, lane.author), branches > 1 && h("bdi.dim", null, lane.branch))),
    lanes.length > NAMED_LANES && h("span.dim", null, "and more, in the same colours"),
  ];
}

export function flowView(main, { parameters: { flow }, signal }) {
  let about, parameters;
  const [facts, lanes, present, branches] = [h("div.about"), h("div.lanes"), h("a.present"), h("span")];
  const select = (node, click) => {
    const changes = { node: node?.id.slice(0, 12) };
    if (click) location.hash = here(changes);
    else move(changes);
  };
  const graph = new Graph(flow, { signal, onSelect: select, onShape: (page) => put(lanes, laneList(page.lanes, about.branches.length)) });
  const panel = new Panel(flow);
  const toggleFold = () => move({ fold: parameters.fold ? null : 1 });
  const fold = button("Fold steps", toggleFold, { title: "Show only checkpoints, forks, merges and rewinds (f)" });
  const find = h("input.find", {
    placeholder: "Go to id", "aria-label": "Go to a node by its id", "data-search": true, spellcheck: "false",
    onkeydown: (event) => {
      if (event.key === "Enter" && find.value.trim()) location.hash = here({ node: find.value.trim().toLowerCase() });
      if (event.key === "Enter" || event.key === "Escape") {
        find.value = "";
        graph.element.focus();
      }
    },
  });
  const layout = h("div.split", null,
    h("section.history", { "aria-label": "History" },
      h("header", null, h("h1", null, h("bdi", null, flow)), facts, h("div.tools", null, branches, fold, find)),
      lanes, present, graph.element, legend()),
    panel.element);
  put(main, h("div", { "aria-busy": "true" }));

  function render() {
    if (!about) return;
    const name = parameters.branch ?? "main", branch = about.branches.find((one) => one.name === name);
    fold.setAttribute("aria-pressed", String(Boolean(parameters.fold)));
    present.href = here({ node: null });
    present.setAttribute("aria-current", String(!parameters.node));
    put(present, h("strong", null, "Present"), h("span.dim", null,
      !branch ? `no nodes on ${name}` : branch.heads.length > 1 ? `the merge of ${count(branch.heads.length)} heads of ${name}` : `the head of ${name}`));
    const names = [...new Set(["main", name, ...about.branches.map((one) => one.name)])];
    if (branches.dataset.shown !== JSON.stringify([name, names])) {
      branches.dataset.shown = JSON.stringify([name, names]);
      put(branches, names.length > 1 && h("select", { "aria-label": "Branch", onchange: (event) => move({ branch: event.target.value, node: null }) },
        names.map((one) => h("option", { value: one, selected: one === name }, one))));
    }
    graph.show({ node: parameters.node, fold: Boolean(parameters.fold), heads: about.branches.flatMap((one) => one.heads) });
    panel.show({ ...parameters, branch: name }, branch, about);
  }

  poll(signal, () => get("flow", { flow }), (found) => {
    const known = layout.isConnected;
    about = found;
    forgetPlot();
    if (about.evicted) return put(main, empty("This flow was evicted from the device", "The aggregator has it. Looking fetches nothing back."));
    if (!about.nodes && !about.problem) return put(main, empty("This flow has no nodes yet", "They appear here as soon as they are written or synced."));
    put(facts,
      h("span.dim", null, plural(about.nodes, "node")),
      about.conflicts > 0 && h("a.badge.warn", { href: link("conflicts", { flow, branch: about.branches.find((one) => one.conflicts)?.name }) }, plural(about.conflicts, "conflict"), " →"),
      about.set_aside > 0 && badge(`${count(about.set_aside)} set aside`, "bad", "Written by a revoked key, and part of no state"),
      about.problem && badge("Unreadable", "bad", about.problem));
    if (known) graph.reload();
    else put(main, layout);
    render();
    if (!known) graph.element.focus({ preventScroll: true });
  }, (error) => put(main, failure(error), h("p.centred", null, h("a", { href: link("") }, "Back to the overview"))));

  const step = (rows) => () => graph.step(rows);
  onKeys(signal, {
    j: step(1), ArrowDown: step(1), k: step(-1), ArrowUp: step(-1), Home: step(-Infinity), End: step(Infinity),
    PageDown: () => graph.step(graph.rowsInView), PageUp: () => graph.step(-graph.rowsInView),
    p: () => graph.selection?.parents.length && select({ id: graph.selection.parents.find((id) => !graph.selection.target?.includes(id)) ?? graph.selection.parents[0] }),
    f: toggleFold,
    m: () => {
      const { node } = current().parameters;
      if (node) toast(`The Diff tab now compares with ${short(node)}`);
      move({ against: node });
    },
    ...Object.fromEntries(TABS.map(([tab], index) => [index + 1, () => move({ tab })])),
  });

  return (given) => {
    parameters = given;
    if (layout.isConnected) render();
  };
}
