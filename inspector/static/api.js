// Requests, the token, and polling.

const POLL_MS = 1500, SLOWEST_POLL_MS = 10_000;
const TOKEN = `flowstate.token:${location.pathname}`;
const TITLES = {
  UnknownFlow: "No such flow or branch",
  UnknownState: "No such node",
  UnknownPath: "Nothing here",
  Corrupted: "Stored data was altered",
  UpgradeRequired: "Written by a newer FlowState",
  Evicted: "Not on this device",
};

/** Tells of "signedout", "reachable" and "unreachable". */
export const connection = new EventTarget();

const bearing = (value) => ({ Authorization: `Bearer ${encodeURI(value ?? "")}` });

// Not a cookie: the browser would send that to every other port of this host, and with other sites' requests.
export const token = {
  get: () => localStorage.getItem(TOKEN),
  set: (value) => localStorage.setItem(TOKEN, value),
  forget: () => localStorage.removeItem(TOKEN),
  /** From a link. Any site can make one, so it replaces a token only if the server takes it. */
  async offer(value) {
    const accepted = () => fetch("api/fleet", { headers: bearing(value) }).then((response) => response.ok, () => false);
    if (!token.get() || await accepted()) token.set(value);
  },
};

export function query(parameters) {
  const search = new URLSearchParams();
  for (const [name, value] of Object.entries(parameters ?? {})) {
    for (const one of [value].flat()) if (one != null && one !== "") search.append(name, one);
  }
  return search.size ? `?${search}` : "";
}

export async function request(path, parameters, options = {}) {
  const headers = { ...bearing(token.get()), ...options.headers };
  let response;
  try {
    response = await fetch(`api/${path}${query(parameters)}`, { ...options, headers });
  } catch {
    connection.dispatchEvent(new Event("unreachable"));
    throw Object.assign(new Error("Check that it is still running."), { title: "The inspector does not answer" });
  }
  connection.dispatchEvent(new Event("reachable"));
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ message: `The server answered ${response.status}.` }));
  if (response.status === 401) connection.dispatchEvent(new Event("signedout"));
  const message = problem.message.replace(/^[a-z]+ /, (word) => word[0].toUpperCase() + word.slice(1));
  throw Object.assign(new Error(message), { title: TITLES[problem.error], kind: problem.error, status: response.status });
}

export const get = async (path, parameters) => (await request(path, parameters)).json();

export const post = async (path, body) =>
  (await request(path, null, { method: "POST", body, headers: { "Content-Type": "application/json" } })).json();

export async function download(path, parameters, name) {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(await (await request(path, parameters)).blob());
  link.download = name;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

/**
 * Calls `show` with what `read` resolves to, whenever that differs from the last time, until `signal` aborts.
 * `fail` hears of errors, but not of an outage once there is something to look at. Returns a way to read at once.
 */
export function poll(signal, read, show, fail) {
  let last, timer, turn = 0;
  async function now() {
    clearTimeout(timer);
    const mine = ++turn, began = performance.now();
    const current = () => mine === turn && !signal.aborted;
    try {
      const data = document.hidden && last ? undefined : await read();
      const text = JSON.stringify(data);
      if (current() && data !== undefined && text !== last) {
        last = text;
        show(data);
      }
    } catch (error) {
      if (current() && (error.status || !last)) {
        last = undefined;
        fail(error);
      }
    }
    // What is slow to answer is asked for less often, so that an open page cannot keep a server busy.
    if (current()) timer = setTimeout(now, Math.min(Math.max(POLL_MS, 3 * (performance.now() - began)), SLOWEST_POLL_MS));
  }
  signal.addEventListener("abort", () => clearTimeout(timer));
  now();
  return now;
}
