// Builds elements. A string always becomes a text node: nothing in the inspector parses markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value == null || value === false) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const entry of Object.entries(value)) element.style.setProperty(...entry);
    else if (name === "class") element.classList.add(...[value].flat().filter(Boolean));
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

/** h("a.button.primary", {href}, "text") */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return fill(element, attributes, children);
}

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const put = (element, ...children) => element.replaceChildren(...present(children));

export const count = (number) => number.toLocaleString("en-US");
export const plural = (number, noun, many = `${noun}s`) => `${count(number)} ${number === 1 ? noun : many}`;
export const short = (state) => state.split("+").map((id) => id.slice(0, 8)).join("+");
export const laneColour = (lane) => ({ "--lane": `var(--lane-${lane % 10})` });

export const badge = (text, tone, title) => h("span.badge", { class: tone, title }, text);
export const button = (text, onclick, attributes) => h("button", { type: "button", onclick, ...attributes }, text);
export const section = (title, ...children) => h("section.block", null, h("h3", null, title), children);
export const empty = (title, ...hint) => h("div.empty", null, h("strong", null, title), h("p", null, hint));
export const notice = (tone, ...children) => h("div.notice", { class: tone, role: "status" }, children);

export function failure(error, retry) {
  return h("div.empty.failed", { role: "alert" },
    h("strong", null, error.title ?? "Something went wrong"),
    h("p", null, error.message),
    retry && button("Try again", retry));
}

/** Fills `target` with what `make` resolves to, unless that is undefined or a later call overtakes it. */
export async function load(target, make) {
  const turn = (target.turn = (target.turn ?? 0) + 1);
  target.setAttribute("aria-busy", "true");
  let content;
  try {
    content = await make();
  } catch (error) {
    content = failure(error, () => load(target, make));
  }
  if (target.turn !== turn) return;
  if (content !== undefined) put(target, content);
  target.removeAttribute("aria-busy");
}

/** A button that gives way to what `make` resolves to. */
export function more(text, make) {
  const control = button(text, async () => {
    control.disabled = true;
    try {
      control.replaceWith(...present([await make()]));
    } catch (error) {
      control.disabled = false;
      toast(error.message, "bad");
    }
  }, { class: "more" });
  return control;
}

export function toast(text, tone) {
  document.querySelector(".toast")?.remove();
  const element = h("div.toast", { class: tone, role: "status" }, text);
  document.body.append(element);
  setTimeout(() => element.remove(), tone === "bad" ? 8000 : 3000);
}

export async function copy(text, what) {
  try {
    await navigator.clipboard.writeText(text);
    toast(`Copied ${what}`);
  } catch {
    prompt(`Copy ${what}:`, text); // the clipboard needs HTTPS or loopback
  }
}

let serverAheadMs = 0;
export const setServerTime = (time) => (serverAheadMs = Date.parse(time) - Date.now());
export const ageSeconds = (time) => (Date.now() + serverAheadMs - Date.parse(time)) / 1000;
export const dateTime = (time) => new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" });

function age(time) {
  const seconds = ageSeconds(time);
  if (seconds < -60 || seconds > 60 * 86400) return new Date(time).toLocaleDateString(undefined, { dateStyle: "medium" });
  if (seconds < 5) return "just now";
  const [length, unit] = [[86400, "d"], [3600, "h"], [60, "min"], [1, "s"]].find(([length]) => seconds >= length);
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

export const ago = (time) => h("time.ago", { datetime: time, title: dateTime(time) }, age(time));

setInterval(() => {
  for (const element of document.querySelectorAll("time.ago")) {
    const text = age(element.dateTime);
    if (element.textContent !== text) element.textContent = text;
  }
}, 1000);
