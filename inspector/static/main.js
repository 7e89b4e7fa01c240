// The frame around every view: signing in, the top bar, the theme, and choosing the view.

import { connection, download, get, token } from "./api.js";
import { conflictsView } from "./conflicts.js";
import { button, empty, failure, h, put, setServerTime, toast } from "./dom.js";
import { fleetView } from "./fleet.js";
import { flowView } from "./flow.js";
import { current, link, onKeys } from "./route.js";

const VIEWS = new Map([["", fleetView], ["flow", flowView], ["conflicts", conflictsView]]);
const KEYS = [
  ["j  ↓", "The older node"], ["k  ↑", "The newer node"], ["p", "The node's parent"], ["Home  End", "The newest, the oldest"],
  ["1 to 5", "The panel's tabs"], ["f", "Fold steps into checkpoints"], ["m", "Mark this node to compare others with"],
  ["/", "Search, or go to a node"], ["?", "This list"],
];

const root = document.documentElement;
const crumbs = h("nav.crumbs", { "aria-label": "Breadcrumbs" });
const live = h("span.live", { role: "status" });
const main = h("main");
let overview, shown;

function leave() {
  shown?.stop.abort();
  shown = undefined;
}

function navigate() {
  const given = location.hash.match(/^#token=(.*)$/);
  if (given) {
    history.replaceState(null, "", "#/"); // so that it is in no link that gets shared
    return token.offer(given[1]).then(start);
  }
  if (!overview) return;
  const { view, parameters } = current();
  const key = JSON.stringify([view, parameters.flow, view === "conflicts" && parameters.branch]);
  if (shown?.key !== key) {
    leave();
    const home = overview.role === "device" ? overview.name ?? "This device" : "Fleet";
    const trail = [[home, link("")]];
    if (view && parameters.flow) trail.push([parameters.flow, link("flow", { flow: parameters.flow })]);
    if (view === "conflicts") trail.push(["Conflicts", location.hash]);
    put(crumbs, trail.map(([text, href]) => h("a", { href }, h("bdi", null, text))));
    document.title = [...trail.map(([text]) => text).reverse(), "FlowState"].join(" · ");
    shown = { key, stop: new AbortController() };
    main.scrollTop = 0;
    if (VIEWS.has(view) && (!view || parameters.flow)) {
      shown.update = VIEWS.get(view)(main, { overview, parameters, signal: shown.stop.signal });
    } else put(main, empty("There is no such page", h("a", { href: link("") }, "Back to the overview")));
  }
  shown.update?.(parameters);
}

function signIn(refused) {
  leave();
  overview = undefined;
  const field = h("input", { type: "password", id: "token", autocomplete: "off", required: true });
  const submit = (event) => {
    event.preventDefault();
    token.set(field.value.trim());
    start();
  };
  put(document.body, h("form.sign-in", { onsubmit: submit },
    h("img", { src: "static/icon.svg", alt: "", width: 40, height: 40 }),
    h("h1", null, "FlowState inspector"),
    h("p", null, "On the machine that holds the folder, ", h("code", null, "flowstate ui DIR --token"), " prints its token."),
    h("label", { for: "token" }, "Token"), field,
    refused && h("p.bad", { role: "alert" }, "That is not this folder's token."),
    h("button.primary", null, "Sign in")));
  field.focus();
}

function switchTheme() {
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.setItem("flowstate.theme", (root.dataset.theme = dark ? "light" : "dark"));
}

function showKeys() {
  const dialog = h("dialog", { onclose: () => dialog.remove(), "aria-label": "Keyboard" },
    h("h2", null, "Keyboard"),
    h("dl.facts", null, KEYS.map(([keys, does]) =>
      [h("dt", null, keys.split("  ").map((key) => h("kbd", null, key))), h("dd", null, does)])),
    button("Close", () => dialog.close()));
  document.body.append(dialog);
  dialog.showModal();
}

async function start() {
  if (!token.get()) return signIn(false);
  leave();
  try {
    overview = await get("fleet");
  } catch (error) {
    if (error.status !== 401) put(document.body, failure(error, start));
    return;
  }
  setServerTime(overview.time);
  const describeApi = () => download("openapi.json", null, "openapi.json").catch((error) => toast(error.message, "bad"));
  const signOut = () => {
    token.forget();
    signIn(false);
  };
  put(document.body,
    h("header.top", null,
      h("a.brand", { href: link("") }, h("img", { src: "static/icon.svg", alt: "", width: 22, height: 22 }), h("span", null, "FlowState")),
      crumbs, live,
      button("API", describeApi, { class: ["quiet", "wide"], title: "Download the OpenAPI description" }),
      button("Keys", showKeys, { class: ["quiet", "wide"] }),
      button("Theme", switchTheme, { class: "quiet", title: "Switch between light and dark" }),
      button("Sign out", signOut, { class: "quiet" })),
    main);
  navigate();
}

function showLive(on) {
  const text = on ? "Live" : "Reconnecting…";
  live.classList.toggle("lost", !on);
  if (live.textContent !== text) live.textContent = text;
}

if (localStorage.getItem("flowstate.theme")) root.dataset.theme = localStorage.getItem("flowstate.theme");
connection.addEventListener("reachable", () => showLive(true));
connection.addEventListener("unreachable", () => showLive(false));
connection.addEventListener("signedout", () => document.querySelector(".sign-in .bad") || signIn(Boolean(token.get())));
addEventListener("hashchange", navigate);
onKeys(undefined, { "?": showKeys, "/": () => document.querySelector("[data-search]")?.focus() });
if (location.hash.startsWith("#token=")) navigate();
else start();
