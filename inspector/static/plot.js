// One number over the flow's generations, with a line for each lane.

import { get } from "./api.js";
import { button, count, h, laneColour, load, plural, short, svg } from "./dom.js";
import { here, move } from "./route.js";

const [WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [540, 190, 56, 24, 12, 22];
const format = (value) => (value && (Math.abs(value) >= 1e7 || Math.abs(value) < 1e-3)
  ? value.toExponential(1) : value.toLocaleString("en-US", { maximumSignificantDigits: 7 }));

let last; // stepping through nodes only moves the cursor, so the series is kept
export const forgetPlot = () => (last = last && { ...last, series: null });

function ticks(low, high, least = 0) {
  const rough = high / 6 - low / 6, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max([1, 2, 5, 10].map((factor) => factor * power).find((one) => one >= rough) ?? rough, least);
  return [0, 1, 2, 3, 4, 5, 6].map((n) => (Math.ceil(low / step) + n) * step + 0).filter((tick) => tick <= high);
}

function chart(series, selected, zoom) {
  const known = series.points.filter((point) => point.value !== null), values = known.map((point) => point.value);
  if (!known.length) return h("p.calm", null, "None of these states has a number at this path.");
  const widen = (low, high, by) => (low === high ? [low - by, high + by] : [low, high]);
  const [low, high] = widen(Math.min(...values), Math.max(...values), Math.abs(values[0]) / 10 || 1);
  const [first, final] = widen(series.points[0].generation, series.points.at(-1).generation, 1);
  const x = (generation) => LEFT + ((generation - first) / (final - first)) * (WIDTH - LEFT - RIGHT);
  const y = (value) => HEIGHT - BOTTOM - 4 - ((value / 2 - low / 2) / (high / 2 - low / 2)) * (HEIGHT - TOP - BOTTOM - 4);
  // A lane's value holds until its next node. Between samples it is unknown, and a straight line is the best guess.
  const exact = series.points.length === series.nodes;
  const reach = (point, before) => (before?.value == null ? "M" : exact ? `H${x(Math.max(point.generation - 1, before.generation))}L` : "L");
  const lines = [...Map.groupBy(series.points.filter((point) => !point.undone), (point) => point.lane)].map(([lane, points]) => svg("path", {
    class: "course", style: laneColour(lane),
    d: points.map((point, n) => (point.value === null ? "" : `${reach(point, points[n - 1])}${x(point.generation)} ${y(point.value)}`)).join(""),
  }));

  const brush = svg("rect", { class: "brush", y: TOP, height: HEIGHT - TOP - BOTTOM });
  const pointer = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(element.getScreenCTM().inverse());
  const generationAt = (px) => Math.min(Math.max(first + ((px - LEFT) / (WIDTH - LEFT - RIGHT)) * (final - first), first), final);
  let from;
  const element = svg("svg", {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `${series.path} ranges from ${format(Math.min(...values))} to ${format(Math.max(...values))}`,
    onpointerdown: (event) => {
      from = pointer(event).x;
      element.setPointerCapture(event.pointerId);
    },
    onpointermove: (event) => {
      if (from === undefined) return;
      brush.setAttribute("x", Math.min(from, pointer(event).x));
      brush.setAttribute("width", Math.abs(from - pointer(event).x));
    },
    onpointerup: (event) => {
      const [start, end] = [from, pointer(event)];
      from = undefined;
      brush.setAttribute("width", 0);
      if (start === undefined) return;
      if (Math.abs(start - end.x) > 8) return zoom(Math.floor(generationAt(Math.min(start, end.x))), Math.ceil(generationAt(Math.max(start, end.x))));
      const distance = (point) => Math.hypot(x(point.generation) - end.x, y(point.value) - end.y);
      location.hash = here({ node: known.reduce((best, point) => (distance(point) < distance(best) ? point : best)).node.slice(0, 12), tab: "state" });
    },
  },
    ticks(low, high).map((tick) => [
      svg("path", { class: "grid", d: `M${LEFT} ${y(tick)}H${WIDTH - RIGHT}` }),
      svg("text", { x: LEFT - 8, y: y(tick) + 3.5, "text-anchor": "end" }, format(tick))]),
    ticks(first, final, 1).map((tick) => svg("text", { x: x(tick), y: HEIGHT - 5, "text-anchor": "middle" }, count(tick))),
    selected?.generation >= first && selected.generation <= final && svg("path", { class: "cursor", d: `M${x(selected.generation)} ${TOP - 6}V${HEIGHT - BOTTOM}` }),
    lines,
    known.map((point) => svg("circle", {
      class: ["point", point.undone && "undone"], style: laneColour(point.lane), cx: x(point.generation), cy: y(point.value),
      r: point.node === selected?.id ? 5 : known.length > 60 ? 1.8 : 3.2,
    }, svg("title", null, `${point.value} at ${short(point.node)}, by ${point.author}`))),
    brush);
  return element;
}

export async function plot(flow, path, selected) {
  const element = h("figure.chart");
  async function draw(range) {
    const key = JSON.stringify([flow, path]);
    if (last?.key !== key || range) last = { key, range: range ?? {} };
    const mine = last, series = (mine.series ??= await get("series", { flow, path, ...mine.range }));
    const zoom = (wanted) => load(element, () => draw(wanted));
    return [
      h("figcaption", null,
        h("code.name", null, series.path),
        h("span.dim", null, "by generation, ", series.points.length < series.nodes
          ? `${count(series.points.length)} of ${plural(series.nodes, "node")}: drag to zoom` : plural(series.nodes, "node")),
        h("div.tools", null,
          mine.range.last !== undefined && button("Zoom out", () => zoom({}), { class: "quiet" }),
          button("Close", () => move({ plot: null }), { class: "quiet" }))),
      chart(series, selected, (first, final) => zoom({ first, last: final })),
    ];
  }
  await load(element, draw);
  return element;
}
