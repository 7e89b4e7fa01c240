// A tensor's thumbnail, statistics and first elements.

import { h, svg } from "./dom.js";

const SIDE_PX = 132;
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];

function heat(level) {
  const at = Math.min(Math.floor(level * 4), 3), part = level * 4 - at;
  return RAMP[at].map((low, channel) => low + (RAMP[at + 1][channel] - low) * part);
}

function pixels(samples, colour) {
  const width = samples[0].length / (colour ? 3 : 1), image = new ImageData(width, samples.length);
  samples.forEach((row, y) => {
    for (let x = 0; x < width; x++) {
      const levels = colour ? row.slice(3 * x, 3 * x + 3) : [row[x]];
      if (!levels.includes(null)) image.data.set([...(colour ? levels.map((one) => one * 255) : heat(levels[0])), 255], 4 * (y * width + x));
    }
  });
  const canvas = h("canvas.picture", { width, height: samples.length });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

function picture({ picture: kind, samples }) {
  if (!samples.length) return null;
  if (kind === "heat" || kind === "image") return pixels(samples, kind === "image");
  const at = (level) => (4 + level * (SIDE_PX - 8)).toFixed(1);
  const d = kind === "points"
    ? samples.map(([x, y]) => `M${at(x)} ${at(1 - y)}h0`)
    : samples[0].map((y, x, row) => (y === null ? "" : `${row[x - 1] == null ? "M" : "L"}${at(x / (row.length - 1))} ${at(1 - y)}`));
  return svg("svg", { class: "picture", viewBox: `0 0 ${SIDE_PX} ${SIDE_PX}` },
    svg("title", null, kind === "points" ? "A sample of the first two columns" : "A sample of the elements, in order"), svg("path", { d: d.join("") }));
}

export function tensorView(tensor) {
  const [rows, columns] = [tensor.shape.at(-2) ?? 1, tensor.shape.at(-1)];
  return h("div.tensor", null, picture(tensor), h("div.numbers", null,
    h("p", null, Object.entries(tensor.statistics).map(([name, value]) => h("span", null, h("span.dim", null, name, " "), value))),
    h("table", null, tensor.corner.map((row) => h("tr", null, row.map((cell) => h("td", null, cell)), columns > row.length && h("td.dim", null, "…")))),
    tensor.corner.length > 0 && (rows > tensor.corner.length || tensor.shape.length > 2) && h("p.dim", null, "…")));
}
