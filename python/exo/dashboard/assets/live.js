// Keeps the store in step with the node, and carries out the user's changes.

import { call } from "./api.js";
import { readCluster } from "./cluster.js";
import { messageOf, notify, redraw, store } from "./store.js";

/** @typedef {import("./store.js").Json} Json */

const PERIOD_MS = 1000;
const DEADLINE_MS = 5000;
/** Free memory drifts, and what fits with it. */
const CATALOGUE_PERIOD_MS = 30_000;

let latestRefresh = 0;
let catalogue = { basis: "", at: 0 };

const get = (/** @type {string} */ path) => call("GET", path, undefined, DEADLINE_MS);

export async function refresh() {
  const turn = ++latestRefresh;
  try {
    const [state, summary, self] = await Promise.all(["state", "v1/cluster", "node_id"].map(get));
    // An answer from before a change must not replace one from after it.
    if (turn !== latestRefresh) return;
    Object.assign(store, { cluster: readCluster(state, summary, self), offline: "" });
    store.needsKey = false;
    refreshCatalogue(state);
  } catch (error) {
    store.offline = store.needsKey ? "" : messageOf(error);
  }
  redraw();
}

/** @param {Json} state */
async function refreshCatalogue(state) {
  const complete = store.cluster?.downloads.filter((download) => download.kind === "complete");
  const maps = [state.customModelCards, state.instances, state.nodeMemory];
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
  } catch {
    // The next refresh tries again, and says so if the node has gone.
    if (catalogue === asked) catalogue.basis = "";
  }
}

export async function follow() {
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  for (;;) {
    if (!document.hidden && !store.needsKey) await refresh();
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
  redraw();
  await work().catch(notify);
  await refresh();
  store.busy.delete(name);
  redraw();
}
