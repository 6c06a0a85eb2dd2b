// Keeps the store in step with the node, and carries out the user's changes.

import { NoAnswer, Refusal, call } from "./api.js";
import { SOURCES, readCluster } from "./cluster.js";
import { dismiss, messageOf, notify, redraw, store } from "./store.js";

/** @typedef {import("./store.js").Json} Json */

const PERIOD_MS = 1000;
const DEADLINE_MS = 5000;
/** Free memory drifts, and what fits with it. */
const CATALOGUE_PERIOD_MS = 30_000;
const UNANSWERED = "The node did not answer, so that change may not have been made.";

/** The notice that an action's last try left, by the action's name. @type {Map<string, string>} */
const failures = new Map();
let latestRefresh = 0;
let catalogue = { basis: "", at: 0 };

const get = (/** @type {string} */ path) => call("GET", path, undefined, { ms: DEADLINE_MS });

export async function refresh() {
  const turn = ++latestRefresh;
  try {
    const answers = await Promise.all(SOURCES.map(get));
    // An answer from before a change must not replace one from after it.
    if (turn !== latestRefresh) return;
    // The page now shows whether it was.
    if (store.offline) dismiss(UNANSWERED);
    Object.assign(store, { cluster: readCluster(answers), offline: "" });
    store.needsKey = false;
    refreshCatalogue(answers[0]);
  } catch (error) {
    if (turn !== latestRefresh) return;
    store.offline = error instanceof Refusal && error.status === 401 ? "" : messageOf(error);
  }
  redraw();
}

/** @param {Json} state */
async function refreshCatalogue(state) {
  const complete = store.cluster?.downloads.filter((download) => download.kind === "complete");
  const maps = [state.customModelCards, state.instances, state.runners, state.nodeMemory];
  const basis = JSON.stringify([maps.map(Object.keys), complete?.map(({ model }) => model)]);
  if (basis === catalogue.basis && Date.now() - catalogue.at < CATALOGUE_PERIOD_MS) return;
  const asked = (catalogue = { basis, at: Date.now() });
  try {
    const paths = ["models", "onboarding", "v1/feature-flags"];
    const [{ data }, { completed }, { disaggregation }] = await Promise.all(paths.map(get));
    const show = (/** @type {Json[]} */ estimates) => {
      if (catalogue !== asked) return;
      const byId = new Map(estimates.map((estimate) => [estimate?.model_id, estimate]));
      store.models = data.map((/** @type {Json} */ it) => ({ ...it, estimate: byId.get(it.id) }));
      Object.assign(store, { onboarded: completed, disaggregation });
      redraw();
    };
    show(store.models?.map((model) => model.estimate) ?? []);
    show((await call("GET", "instance/estimates")).estimates);
  } catch (error) {
    store.catalogueError = error instanceof Refusal ? error.message : "";
    // The next refresh tries again, and says so if the node has gone.
    if (catalogue === asked) catalogue.basis = "";
  }
}

/** Has the next refresh read it again, after a change that the state does not show. */
export function forgetCatalogue() {
  catalogue = { basis: "", at: 0 };
}

export async function follow() {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  for (;;) {
    if (!document.hidden && (!store.needsKey || store.offline)) await refresh();
    await new Promise((resolve) => setTimeout(resolve, PERIOD_MS));
  }
}

/**
 * Runs a change, unless one of that name is under way, and shows its result or its error.
 * @param {string} name
 * @param {() => Promise<unknown>} work
 */
export async function act(name, work) {
  if (store.busy.has(name)) return;
  store.busy.add(name);
  dismiss(failures.get(name));
  failures.forEach((text, key) => store.notices.includes(text) || failures.delete(key));
  redraw();
  await work().catch((error) => {
    const text = error instanceof NoAnswer ? UNANSWERED : messageOf(error);
    failures.set(name, text);
    notify(text);
  });
  await refresh();
  store.busy.delete(name);
  redraw();
}
