// The graph as a list of rows, newest first. Only the rows in view are fetched and drawn.

import { get } from "./api.js";
import { ago, badge, button, count, failure, h, laneColour, plural, put, short, svg } from "./dom.js";

const ROW_PX = 32, LANE_PX = 20, MARGIN_PX = 20;
const PAGE_ROWS = 80, KEPT_PAGES = 24, MAX_UNFOLDED = 64;
const MAX_HEIGHT_PX = 8_000_000; // browsers refuse much taller elements, so beyond this the scrollbar is scaled

export function flags(node) {
  return [
    node.problem && badge("unreadable", "bad", node.problem),
    node.set_aside && badge("set aside", "bad", "Written by a revoked key, and part of no state"),
    node.revoked && !node.set_aside && badge("revoked key", "bad", "Written by a key after its revocation"),
    node.erased > 0 && badge(`${count(node.erased)} erased`, "warn", "Some of its records were erased"),
    node.skipped.length > 0 && badge("skipped records", "warn"),
    node.origin === "untrusted" && badge("untrusted", "warn"),
    node.undone && badge("abandoned", null, "A rewind has undone this step"),
    node.branch !== "main" && badge(node.branch, "accent", "Branch"),
  ];
}

function curve(edge, x, y) {
  const [x1, y1, x2, y2] = [x(edge.child_column), y(edge.child), x(edge.parent_column), y(edge.parent)];
  const bend = (xa, ya, xb, yb) => `C${xa} ${(ya + yb) / 2} ${xb} ${(ya + yb) / 2} ${xb} ${yb}`;
  const along = { child: x1, parent: x2, beside: x1 + (x2 > x1 ? 1 : -1) * (LANE_PX / 2) }[edge.via];
  const turn = edge.via === "beside" ? ROW_PX * 0.75 : ROW_PX;
  const top = along === x1 ? y1 : y1 + turn, bottom = along === x2 ? y2 : y2 - turn;
  return `M${x1} ${y1}${bend(x1, y1, along, top)}V${bottom}${bend(along, bottom, x2, y2)}`;
}

function mark({ node, lane }, x, y) {
  const shared = { class: ["mark", (node.undone || node.set_aside) && "undone"], style: laneColour(lane) };
  const hollow = { ...shared, class: [...shared.class, "hollow"] };
  if (node.kind === "rewind") return svg("path", { ...shared, d: `M${x - 6.5} ${y}l11 -6.5v13z` });
  if (node.checkpoint) return svg("path", { ...(node.parents.length > 1 ? hollow : shared), d: `M${x} ${y - 7}l7 7l-7 7l-7 -7z` });
  if (node.parents.length > 1) return svg("circle", { ...hollow, cx: x, cy: y, r: 5 });
  return svg("circle", { ...shared, cx: x, cy: y, r: 4.5 });
}

export function legend() {
  const sample = (text, node) => h("span", null,
    svg("svg", { width: 16, height: 16, "aria-hidden": "true" }, mark({ node: { parents: [], ...node }, lane: 0 }, 8, 8)), text);
  return h("footer.legend", null,
    sample("step"), sample("checkpoint", { checkpoint: true }), sample("merge", { parents: [1, 2] }),
    sample("rewind", { kind: "rewind" }), sample("abandoned", { undone: true }));
}

export class Graph {
  #flow; #options; #pages = new Map(); #loading = new Set();
  #shape; #epoch = 0; #fold = false; #unfolded = [];
  #selected; #row; #heads = new Set(); #frame; #reloading = Promise.resolve(); #asked = 0;
  #window = h("div.window");
  #sizer = h("div.sizer", null, this.#window);
  element = h("div.graph", { tabindex: 0, role: "listbox", "aria-label": "Nodes, newest first", onscroll: () => this.#redraw() }, this.#sizer);

  constructor(flow, options) {
    this.#flow = flow;
    this.#options = options;
    const observer = new ResizeObserver(() => this.#redraw());
    observer.observe(this.element);
    options.signal.addEventListener("abort", () => observer.disconnect());
  }

  #fetch(parameters) {
    return get("graph", { flow: this.#flow, limit: PAGE_ROWS, fold: this.#fold, unfold: this.#unfolded, ...parameters });
  }

  #at(row) {
    return this.#pages.get(Math.floor(row / PAGE_ROWS))?.rows[row % PAGE_ROWS];
  }

  #rowOf(id) {
    for (const page of this.#pages.values()) {
      const index = page.rows.findIndex(({ node }) => node.id.startsWith(id));
      if (index >= 0) return page.start + index;
    }
  }

  get #scale() {
    const full = this.#shape.total * ROW_PX, view = this.element.clientHeight;
    return full > MAX_HEIGHT_PX ? (full - view) / (MAX_HEIGHT_PX - view) : 1;
  }

  get #top() {
    return this.#shape ? this.element.scrollTop * this.#scale : 0;
  }

  set #top(pixels) {
    this.element.scrollTop = pixels / this.#scale;
  }

  /** Reads the rows again, and keeps the node `anchor`, by default the first in view, where it is on the screen. */
  reload(anchor) {
    this.#reloading = this.#reloading.then(async () => {
      const top = this.#top;
      anchor ??= top > 0 ? this.#at(Math.floor(top / ROW_PX))?.node.id : undefined;
      const before = anchor && this.#rowOf(anchor);
      this.#epoch += 1;
      try {
        const page = await this.#fetch({ find: anchor });
        const after = before === undefined ? top : top + (page.found - before) * ROW_PX;
        const number = page.start / PAGE_ROWS, inView = [after, after + this.element.clientHeight];
        const others = new Set(inView.map((y) => Math.max(Math.floor(y / ROW_PX / PAGE_ROWS), 0)));
        const rest = [...others].filter((other) => other !== number && other * PAGE_ROWS < page.total);
        const pages = [page, ...(await Promise.all(rest.map((other) => this.#fetch({ start: other * PAGE_ROWS }))))];
        const scrolledSince = this.#top - top;
        this.#epoch += 1;
        this.#pages = new Map(pages.map((one) => [one.start / PAGE_ROWS, one]));
        this.#shape = page;
        this.#sizer.style.height = `${Math.min(page.total * ROW_PX, MAX_HEIGHT_PX)}px`;
        this.#top = after + scrolledSince;
        this.#row = this.#selected && this.#rowOf(this.#selected);
        this.#options.onShape(page);
        this.#draw();
      } catch (error) {
        put(this.#window, failure(error, () => this.reload()));
      }
    });
    return this.#reloading;
  }

  async #page(number) {
    if (this.#pages.has(number)) return;
    const epoch = this.#epoch;
    this.#keep(await this.#fetch({ start: number * PAGE_ROWS }), epoch);
  }

  #keep(page, epoch) {
    if (epoch !== this.#epoch) return;
    // If the flow has grown since, its rows have moved: take the page that has them where the others expect them.
    if (page.version !== this.#shape.version) this.reload();
    this.#pages.set(page.start / PAGE_ROWS, page);
    if (this.#pages.size > KEPT_PAGES) this.#pages.delete(this.#pages.keys().next().value);
  }

  /** `heads` get a label. Returns once the node is in view; a folded one is unfolded. */
  async show({ node, fold, heads }) {
    const moved = node !== this.#selected || fold !== this.#fold, asked = ++this.#asked;
    this.#selected = node;
    this.#heads = new Set(heads);
    if (fold !== this.#fold || !this.#shape) {
      this.#fold = fold;
      this.#unfolded = [];
      await this.reload();
    }
    if (!this.#shape || asked !== this.#asked) return;
    if (node && moved && this.#rowOf(node) === undefined) {
      const epoch = this.#epoch, page = await this.#fetch({ find: node }).catch(() => null); // the panel tells of a wrong id
      if (page) this.#keep(page, epoch);
      if (page && this.#rowOf(node) === undefined) {
        if (fold) this.#unfolded = [...this.#unfolded, page.rows[page.found - page.start].node.id].slice(-MAX_UNFOLDED);
        await this.reload(node);
      }
      if (this.#selected !== node) return;
    }
    this.#row = node ? this.#rowOf(node) : undefined;
    if (moved) this.#reveal(node ? this.#row : 0);
    this.#draw();
  }

  #reveal(row) {
    if (row === undefined) return;
    const y = row * ROW_PX, top = this.#top, view = this.element.clientHeight;
    if (y < top - view || y > top + 2 * view) this.#top = y - view / 2;
    else if (y < top + ROW_PX) this.#top = y - ROW_PX;
    else if (y > top + view - 2 * ROW_PX) this.#top = y - view + 2 * ROW_PX;
  }

  /** Selects the node so many rows further down. Above the first row is the present. */
  async step(rows) {
    if (!this.#shape?.total) return;
    if (this.#selected && this.#row === undefined) this.#row = (await this.#fetch({ find: this.#selected }).catch(() => ({}))).found;
    const from = this.#row ?? -1;
    if (from <= 0 && rows === -1) return this.#options.onSelect(null);
    const row = (this.#row = Math.max(Math.min(from + rows, this.#shape.total - 1), 0));
    if (!this.#at(row)) await this.#page(Math.floor(row / PAGE_ROWS)).catch(() => {});
    if (this.#row === row && this.#at(row)) this.#options.onSelect(this.#at(row).node);
  }

  get rowsInView() {
    return Math.max(Math.floor(this.element.clientHeight / ROW_PX) - 2, 2);
  }

  get selection() {
    return this.#at(this.#row)?.node;
  }

  #toggle({ node, unfolded }) {
    this.#unfolded = unfolded ? this.#unfolded.filter((id) => id !== node.id) : [...this.#unfolded, node.id].slice(-MAX_UNFOLDED);
    this.reload(node.id);
  }

  #redraw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    if (!this.#shape) return;
    const top = this.#top, { total, columns } = this.#shape;
    const first = Math.max(Math.floor(top / ROW_PX) - 4, 0);
    const last = Math.min(Math.ceil((top + this.element.clientHeight) / ROW_PX) + 4, total) - 1;
    const width = 2 * MARGIN_PX + Math.max(columns - 1, 0) * LANE_PX, height = Math.max(last - first + 1, 0) * ROW_PX;
    const x = (column) => MARGIN_PX + column * LANE_PX;
    const y = (row) => (Math.min(Math.max(row, first - 3), last + 3) - first + 0.5) * ROW_PX;
    const lines = new Map(), rows = [], marks = [];
    for (let number = Math.floor(first / PAGE_ROWS); number <= Math.floor(last / PAGE_ROWS); number++) {
      for (const edge of this.#pages.get(number)?.edges ?? []) {
        if (edge.child <= last && edge.parent >= first) lines.set(`${edge.child} ${edge.parent}`, edge);
      }
      // Two at a time, so that dragging the scrollbar does not ask for every page that it passes.
      if (!this.#pages.has(number) && !this.#loading.has(number) && this.#loading.size < 2) {
        this.#loading.add(number);
        this.#page(number)
          .then(() => this.#redraw(), (error) => put(this.#window, failure(error, () => this.reload())))
          .finally(() => this.#loading.delete(number));
      }
    }
    for (let row = first; row <= last; row++) {
      const item = this.#at(row);
      rows.push(item ? this.#drawRow(item, row) : h("div.row.waiting"));
      if (item) marks.push(mark(item, x(item.column), y(row)));
    }
    const paths = [...lines.values()].map((edge) => svg("path", {
      d: curve(edge, x, y),
      class: ["edge", edge.kind !== "step" && edge.kind, edge.undone && "undone"],
      style: laneColour(edge.lane),
    }));
    this.#window.style.transform = `translateY(${first * ROW_PX - top + this.element.scrollTop}px)`;
    this.#window.style.setProperty("--gutter", `${width}px`);
    put(this.#window, rows, svg("svg", { width, height, "aria-hidden": "true" }, paths, marks));
    this.element.setAttribute("aria-activedescendant", this.#row === undefined ? "" : `row-${this.#row}`);
  }

  #drawRow(item, row) {
    const { node } = item;
    // On the press, since a live flow may replace this element before the click ends.
    const onmousedown = (event) => event.button === 0 && (event.target.closest("button") ? this.#toggle(item) : this.#options.onSelect(node, true));
    return h("div.row", {
      id: `row-${row}`, role: "option", "aria-selected": String(row === this.#row), "aria-posinset": row + 1,
      "aria-setsize": this.#shape.total, class: (node.undone || node.set_aside) && "undone", style: laneColour(item.lane), onmousedown,
    },
      h("code.id", null, short(node.id)),
      h("bdi.summary", { title: node.summary }, node.summary),
      this.#fold && item.folded > 0 && button(`${item.unfolded ? "−" : "+"} ${plural(item.folded, "step")}`,
        (event) => event.detail === 0 && this.#toggle(item), { class: "fold", "aria-expanded": String(item.unfolded) }),
      flags(node),
      this.#heads.has(node.id) && badge("head", "accent", "One of the newest nodes of the branch"),
      h("bdi.author", null, node.author),
      h("span.when", null, node.time && ago(node.time)));
  }
}
