// The first page: what needs attention, the devices, and the flows.

import { get, poll } from "./api.js";
import { ageSeconds, ago, badge, button, count, empty, failure, h, notice, plural, put } from "./dom.js";
import { link, move } from "./route.js";

const QUIET_S = 150; // an idle live device calls at least once a minute

function table(columns, rows) {
  const kind = (index) => columns[index][1];
  return h("div.scrolls", null, h("table", null,
    h("thead", null, h("tr", null, columns.map(([title], index) => h("th", { class: kind(index) }, title)))),
    h("tbody", null, rows.map((cells) => h("tr", null, cells.map((cell, index) => h("td", { class: kind(index) }, cell)))))));
}

/** A card that keeps one page of a list up to date. */
function pagedCard(signal, { title, path, limit, search, render, onPage, counted = true }) {
  const body = h("div", { "aria-busy": "true" }), total = h("span.total"), footer = h("footer");
  let cursors = [undefined];
  const turnTo = (next) => {
    cursors = next;
    refresh();
  };
  const read = async () => {
    const wanted = search?.value ?? "", page = await get(path, { limit, after: cursors.at(-1), search: wanted });
    const quiet = page.items.map((item) => item.last_contact && ageSeconds(item.last_contact) > QUIET_S);
    return { ...page, wanted, quiet, number: cursors.length };
  };
  const refresh = poll(signal, read, (page) => {
    if (!page.items.length && cursors.length > 1) return turnTo(cursors.slice(0, -1));
    body.removeAttribute("aria-busy");
    total.textContent = count(page.conflicts ?? page.total);
    put(body, render(page));
    put(footer, (page.next !== null || cursors.length > 1) && [
      h("span.dim", null, `Page ${count(page.number)} of ${count(Math.ceil(page.total / limit))}`),
      button("Previous", () => turnTo(cursors.slice(0, -1)), { disabled: cursors.length === 1 }),
      button("Next", () => turnTo([...cursors, page.next]), { disabled: page.next === null }),
    ]);
    onPage?.(page);
  }, (error) => put(body, failure(error)));
  search?.addEventListener("input", () => turnTo([undefined]));
  return h("section.card", { "aria-label": title }, h("header", null, h("h2", null, title, counted && total), search), body, footer);
}

function deviceStatus(device) {
  if (device.revoked) return badge("Revoked", "bad", "The aggregator refuses this key");
  return [
    device.cloned && badge("Cloned", "warn", "Its key has written from two places in the last week"),
    device.backlog > 0 && device.name !== null && badge("Behind", "warn", "It holds nodes that the aggregator has not acknowledged"),
    !device.last_contact ? badge(device.name === null ? "Not joined" : "Never synced")
      : ageSeconds(device.last_contact) > QUIET_S ? badge("Away", null, "No contact in the last few minutes")
      : !device.backlog && badge("In step", "good"),
  ];
}

function devices(page, own) {
  if (!page.total && page.wanted) return empty("No device matches", "Search by part of a name, or the start of a key.");
  if (!page.total) return empty("No device has joined", h("code", null, "flowstate cloud invite DIR"), " makes an invitation.");
  return [
    table(
      [["Device"], ["Status"], [own ? "Last sync" : "Last contact"], ["Backlog", "number"], ["Flows allowed", "wide"], ["Key", "wide"]],
      page.items.map((device) => [
        h("bdi.name", null, device.name ?? "This device"),
        deviceStatus(device),
        device.last_contact ? ago(device.last_contact) : h("span.dim", null, "never"),
        device.backlog === null ? h("span.dim", null, "unknown") : h("span", { class: !device.backlog && "dim" }, plural(device.backlog, "node")),
        h("code.dim", null, device.allow.join("  ")),
        h("code.dim", { title: device.key }, device.key.slice(0, 12)),
      ])),
    page.items.map((device) => device.peers.length > 0 && notice(null, "The aggregator is away. Syncing with ", device.peers.join(", "))),
    page.items.map((device) => device.problem && notice("bad", "Sync fails: ", device.problem)),
  ];
}

function flows(page) {
  if (!page.total && page.wanted) return empty("No flow matches", "Search by any part of a name.");
  if (!page.total) return empty("No flows yet", "They appear here as soon as they are written or synced.");
  return table(
    [["Flow"], ["Status"], ["Newest node"], ["Nodes", "number"], ["Branches", "wide"]],
    page.items.map((flow) => [
      h("a.name", { href: link("flow", { flow: flow.name }) }, h("bdi", null, flow.name)),
      [
        flow.conflicts > 0 && badge(plural(flow.conflicts, "conflict"), "warn"),
        flow.problem && badge("Unreadable", "bad", flow.problem),
        flow.set_aside > 0 && badge(`${count(flow.set_aside)} set aside`, "bad", "Written by a revoked key"),
        flow.evicted ? badge("Evicted", null, "Compaction has left it to the aggregator") : !flow.problem && !flow.conflicts && h("span.dim", null, flow.conflicts === null ? "checking…" : "No conflicts"),
      ],
      flow.author ? [flow.time && ago(flow.time), h("span.dim", null, " by ", h("bdi", null, flow.author))] : h("span.dim", null, "none"),
      count(flow.nodes),
      h("span.dim", null, flow.branches.slice(0, 3).map((one) => one.name).join(", "),
        flow.branches.length > 3 && ` and ${flow.branches.length - 3} more`),
    ]));
}

function conflicts(page) {
  return [
    page.items.map((one) => h("a.trouble", { href: link(one.problem ? "flow" : "conflicts", { flow: one.flow, branch: one.branch }) },
      h("bdi.name", null, one.flow),
      one.branch !== "main" && badge(one.branch),
      one.problem ? h("span.what.bad", null, one.problem) : h("span.what", null,
        h("code", null, one.paths.join(", ")),
        one.conflicts > one.paths.length && ` and ${count(one.conflicts - one.paths.length)} more`,
        h("span.dim", null, ` written by ${new Intl.ListFormat("en").format(one.authors)}`)),
      h("span.go", null, one.problem ? "Open →" : "Resolve →"))),
    page.unchecked > 0 ? h("p.calm", null, `Checking ${plural(page.unchecked, "more flow")}…`)
      : !page.total && h("p.calm", null, "No open conflicts: all concurrent work has merged."),
  ];
}

export function fleetView(main, { overview, parameters, signal }) {
  const own = overview.role === "device";
  const field = (label, attributes) => h("input", { type: "search", placeholder: label, "aria-label": label, maxlength: 256, ...attributes });
  const search = field("Search flows", { value: parameters.search, "data-search": true, oninput: () => move({ search: search.value }) });
  const troubled = pagedCard(signal, {
    title: "Open conflicts", path: "fleet/conflicts", limit: 8, render: conflicts,
    onPage: (page) => troubled.classList.toggle("alert", page.total > 0),
  });
  put(main, h("div.page", null,
    h("h1", null, h("bdi", null, own ? overview.name ?? "This device" : "Fleet")),
    h("p.dim", null, own ? "One device's replica" : "The aggregator's copy",
      overview.fleet && [" of fleet ", h("code", { title: overview.fleet }, overview.fleet.slice(0, 12))]),
    troubled,
    pagedCard(signal, {
      title: own ? "Sync" : "Devices", path: "devices", limit: 10, search: own ? null : field("Search devices"),
      counted: !own, render: (page) => devices(page, own),
    }),
    pagedCard(signal, { title: "Flows", path: "flows", limit: 25, search, render: flows })));
}
