// The list of traces, and the one that is chosen.

import { call, route } from "../api.js";
import { h } from "../dom.js";
import { joined, moment, shortName } from "../format.js";
import { Remote } from "../remote.js";
import { button, destructive, select, sentence } from "../widgets.js";
import { readTimeline, timeline } from "./timeline.js";

/** @typedef {import("../store.js").Json} Json */

const LIST_LIFE_MS = 2000;

/** @type {Remote<{ traces: Json[], enabled: boolean }>} */
const list = new Remote();
/** @type {Remote<{ file: Json, lanes: ReturnType<typeof readTimeline> }>} */
const shown = new Remote();

// The list is read again on each visit, so that the visit starts from the newest.
addEventListener("hashchange", () => location.hash.startsWith("#/traces/") || list.forget());

/**
 * @param {string} id
 * @param {AbortSignal} signal
 */
async function load(id, signal) {
  const file = await call("GET", route`v1/traces/${id}/raw`, undefined, { signal });
  if (!Array.isArray(file?.traceEvents)) throw new Error("This file is not a trace.");
  return { file, lanes: readTimeline(file.traceEvents) };
}

/**
 * A plain link could not carry the API key.
 * @param {string} id
 * @param {Json} file
 */
function download(id, file) {
  const url = URL.createObjectURL(new Blob([JSON.stringify(file)], { type: "application/json" }));
  Object.assign(document.createElement("a"), { href: url, download: `trace_${id}.json` }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

/**
 * @param {string} id
 * @param {string} name
 * @returns {import("../widgets.js").Removal}
 */
function deleting(id, name) {
  const work = async () => {
    await call("POST", "v1/traces/delete", { taskIds: [id] });
    list.forget();
    if (location.hash === `#/traces/${id}`) location.replace("#/traces");
  };
  const details = [name, "Only this node’s copy is deleted."];
  return { text: "Delete this trace?", action: "Delete", details, work };
}

/** @param {boolean} enabled */
function empty(enabled) {
  const advice = enabled
    ? "Tracing is on, so the next request is drawn here, node by node."
    : "Start the nodes with `EXO_TRACING_ENABLED=true`, and each request is drawn here, node by node.";
  return h("p.card.muted", {}, "There are no traces. ", sentence(advice));
}

/**
 * @param {import("../cluster.js").Cluster} cluster
 * @param {string} [chosen]
 */
export function tracesView(cluster, chosen) {
  list.follow("traces", (signal) => call("GET", "v1/traces", undefined, { signal }), {
    lifeMs: () => LIST_LIFE_MS,
  });
  const traces = list.value?.traces ?? [];
  const id = chosen || traces[0]?.taskId;
  // The address holds the trace from now on, so that a newer one does not take its place.
  if (id && !chosen) history.replaceState(null, "", `#/traces/${id}`);
  const { value, error } = id ? shown.follow(id, (signal) => load(id, signal)) : new Remote();
  const problem = error || list.error;
  const { model = "", nodes = [] } = value?.file.otherData ?? {};
  return h(
    "div.page",
    {},
    h("h1.unseen", {}, "Traces"),
    id ? controls(id, traces, value?.file) : list.value && empty(list.value.enabled),
    value && timeline(shortName(model), value.lanes, namesOf(nodes, cluster)),
    problem && h("p.alert.bad", {}, h("span", {}, sentence(problem))),
  );
}

/**
 * What each rank's node is called now, or else was called then.
 * @param {{ id: string, name: string }[]} recorded
 * @param {import("../cluster.js").Cluster} cluster
 */
function namesOf(recorded, { nodes }) {
  return recorded.map(({ id, name }) => {
    const isShared = recorded.some((it) => it.name === name && it.id !== id);
    return (
      nodes.find((it) => it.id === id)?.name ?? (isShared ? `${name} (${id.slice(0, 8)})` : name)
    );
  });
}

/**
 * @param {string} id
 * @param {Json[]} traces
 * @param {Json | undefined} file
 */
function controls(id, traces, file) {
  const names = new Map(
    traces.map(({ taskId, createdAt }) => [
      taskId,
      joined(
        moment(createdAt),
        taskId.slice(0, 8),
        taskId.endsWith("-prefill") && "linked prefill",
      ),
    ]),
  );
  const nameOf = (/** @type {string} */ it) => names.get(it) ?? it.slice(0, 8);
  const open = (/** @type {string} */ choice) => (location.hash = `#/traces/${choice}`);
  const newest = traces[0]?.taskId ?? id;
  return h(
    "div.row.apart",
    {},
    h(
      "div.row",
      {},
      select("Trace", [...new Set([...names.keys(), id])], id, open, nameOf),
      newest !== id && button("Show the newest", () => open(newest)),
    ),
    h(
      "div.row",
      {},
      file && button("Download for Perfetto", () => download(id, file)),
      names.has(id) && destructive("Delete", "delete trace", deleting(id, nameOf(id))),
    ),
  );
}
