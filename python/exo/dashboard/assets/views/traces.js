// The list of traces, and the one that is chosen.

import { call, route } from "../api.js";
import { h } from "../dom.js";
import { joined, shortName } from "../format.js";
import { messageOf, redraw } from "../store.js";
import { action, button, select, sentence } from "../widgets.js";
import { readTimeline, timeline } from "./timeline.js";

/** @typedef {import("../store.js").Json} Json */

const LIST_PERIOD_MS = 2000;

/** @type {{ traces?: Json[], at: number }} */
const list = { at: 0 };
/** @type {{ id: string, file?: Json, lanes?: ReturnType<typeof readTimeline>, error?: string }} */
let shown = { id: "" };

async function loadList() {
  list.at = Infinity;
  // The page as a whole says so if the node has gone.
  list.traces = (await call("GET", "v1/traces").catch(() => list)).traces;
  list.at = Date.now();
  redraw();
}

/** @param {string} id */
async function load(id) {
  /** @type {typeof shown} */
  const asked = (shown = { id });
  try {
    asked.file = await call("GET", route`v1/traces/${id}/raw`);
    asked.lanes = readTimeline(asked.file?.traceEvents);
  } catch (error) {
    asked.error = messageOf(error);
  }
  redraw();
}

/** A plain link could not carry the API key. */
function download() {
  const url = URL.createObjectURL(
    new Blob([JSON.stringify(shown.file)], { type: "application/json" }),
  );
  Object.assign(document.createElement("a"), {
    href: url,
    download: `trace_${shown.id}.json`,
  }).click();
  setTimeout(() => URL.revokeObjectURL(url), 60_000);
}

async function remove() {
  await call("POST", "v1/traces/delete", { taskIds: [shown.id] });
  await loadList();
  location.hash = "#/traces";
}

/**
 * @param {unknown} _cluster
 * @param {string} [chosen] Unset follows the newest.
 */
export function tracesView(_cluster, chosen) {
  if (Date.now() - list.at > LIST_PERIOD_MS) loadList();
  const id = chosen || list.traces?.[0]?.taskId;
  if (id && id !== shown.id) load(id);
  const how =
    "start the nodes with `EXO_TRACING_ENABLED=true`, and each request is drawn here, node by node.";
  const names = new Map(
    (list.traces ?? []).map(({ taskId, createdAt }) => [
      taskId,
      joined(
        new Date(createdAt).toLocaleString(),
        taskId.slice(0, 8),
        taskId.endsWith("-prefill") && "linked prefill",
      ),
    ]),
  );
  const open = (/** @type {string} */ choice) => (location.hash = `#/traces/${choice}`);
  const controls = h(
    "div.row.apart",
    {},
    select("Trace", [...names.keys()], id, open, (it) => names.get(it) ?? it),
    h(
      "div.row",
      {},
      shown.file && button("Download for Perfetto", download),
      action("Delete", "delete trace", remove),
    ),
  );
  return h(
    "div.page",
    {},
    h("h1.unseen", {}, "Traces"),
    id ? controls : list.traces && h("p.card.muted", {}, "There are no traces. ", sentence(how)),
    id && shown.error && h("p.alert.bad", {}, h("span", {}, sentence(shown.error))),
    id && shown.lanes && timeline(shortName(shown.file?.otherData?.model ?? ""), shown.lanes),
  );
}
