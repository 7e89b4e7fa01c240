// Everything that a view shows is named in the fragment, so its link can be shared and the back button works.

import { query } from "./api.js";

export function current() {
  const [, view, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { view, parameters: Object.fromEntries(new URLSearchParams(search)) };
}

export const link = (view, parameters) =>
  `#/${view}${query({ ...parameters, branch: parameters?.branch === "main" ? null : parameters?.branch })}`;

/** This view's link with some parameters changed. */
export const here = (changes) => link(current().view, { ...current().parameters, ...changes });

/** Small moves, such as stepping and typing, replace the history's entry and do not add one. */
export function move(changes) {
  history.replaceState(null, "", here(changes));
  dispatchEvent(new Event("hashchange"));
}

/** Calls `keys[event.key]`, unless the key was meant for a field or for the browser. */
export function onKeys(signal, keys) {
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, textarea, select, dialog")) return;
    if (!Object.hasOwn(keys, event.key)) return;
    event.preventDefault();
    keys[event.key](event);
  }, { signal });
}
