// An agent's memory tree, and the context that the model would get.

import { get } from "./api.js";
import { badge, button, copy, count, empty, h, more, plural } from "./dom.js";
import { move } from "./route.js";

const PAGE_STEPS = 100, CLAMPED_CHARS = 360, CLAMPED_LINES = 5;
const NO_MEMORY = () => empty("No agent memory in this state", "A flow that is written through ", h("code", null, "Memory"), ", or made by ",
  h("code", null, "flowstate import"), ", shows its steps here, and a LangGraph thread its messages.");

/** JSON on one line is indented, token by token: parsing and printing it would change its numbers. */
function indented(content) {
  try {
    if (content.length < 100 || content.includes("\n") || typeof JSON.parse(content) !== "object") return content;
  } catch {
    return content;
  }
  let depth = 0;
  const line = (change) => `\n${"  ".repeat(Math.min((depth += change), 16))}`;
  return content.replace(/"(?:[^"\\]|\\.)*"|\[\]|\{\}|[[\]{},:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return token + line(1);
    if (token === "}" || token === "]") return line(-1) + token;
    return token === "," ? token + line(0) : token === ":" ? ": " : token.trim();
  });
}

function text(content, cut, whole, tag = "div.said") {
  const all = () => h(tag, null, whole && tag === "pre.said" ? indented(content) : content, cut > 0 && h("span.dim", null, `… ${plural(cut, "more character")} under State`));
  const start = content.slice(0, CLAMPED_CHARS).split("\n").slice(0, CLAMPED_LINES).join("\n");
  if (whole || content.length - start.length < 80) return all();
  const clamped = h(tag, null, start, "… ", button("Show all", () => clamped.replaceWith(all()), { class: "more" }));
  return clamped;
}

export function stepCard(step, whole) {
  const style = { "--depth": Math.min(step.depth, 8) };
  if (step.kind === "subgoal") return h("div.subgoal", { style }, badge("subgoal", "accent"), h("bdi", null, step.text), step.open && badge("open"));
  if (step.kind === "turn") return h("div.subgoal", { style }, badge(step.text, "accent"));
  const who = step.kind === "message" ? step.role : step.kind;
  return h("article.step", { style, "data-who": who },
    h("header", null, h("strong", null, who), step.result_of && h("code.dim", null, step.result_of),
      step.erased && badge("erased", "warn"),
      step.origin === "untrusted" && badge("untrusted", "warn"),
      step.compressed && badge("not in context", null, "A summary stands for this step, or it was recorded outside the context")),
    !step.text && !step.calls.length && h("div.said.dim", null, "empty"),
    step.text && text(step.text, step.cut, whole, step.role === "tool" ? "pre.said" : undefined),
    step.calls.map((call) => h("div.call", null, h("code.name", null, call.name), text(call.arguments, 0, whole, "pre.said"))));
}

function keyChoice(tree) {
  return tree.keys.length > 1 && h("select", { "aria-label": "Memory", onchange: (event) => move({ key: event.target.value }) },
    tree.keys.map((key) => h("option", { value: key, selected: key === tree.key }, key)));
}

export async function memoryTab({ flow, branch, state, key }) {
  const read = (start, limit) => get("memory", { flow, branch, state, key, start, limit });
  const steps = (page) => [
    page.start > 0 && more(`Show earlier steps (${count(page.start)} left)`,
      async () => steps(await read(Math.max(page.start - PAGE_STEPS, 0), Math.min(page.start, PAGE_STEPS)))),
    page.steps.map((step) => stepCard(step)),
  ];
  const tree = await read(undefined, PAGE_STEPS);
  if (tree.key === null) return NO_MEMORY();
  return [h("div.bar", null, keyChoice(tree), h("span.dim", null, plural(tree.total, "step"), " in effect, oldest first")), steps(tree)];
}

export async function contextTab({ flow, branch, state, key, budget = 2000 }) {
  const field = h("input", { type: "number", id: "budget", min: 16, max: 1_000_000, value: budget, onchange: () => field.reportValidity() && move({ budget: field.value }) });
  const context = await get("context", { flow, branch, state, key, budget }).catch((error) => {
    if (error.kind !== "UnknownPath") throw error;
  });
  if (!context) return NO_MEMORY();
  return [
    h("div.bar", null, h("label", { for: "budget" }, "Budget"), field,
      h("span.dim", null, `${count(context.tokens)} tokens used, by estimate`),
      h("div.tools", null, button("Copy text", () => copy(context.text, "the context")))),
    context.messages.map((message) => stepCard(message, message.kind === "memory")),
  ];
}
