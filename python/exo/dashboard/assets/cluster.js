// Reads `/state`, and the routes beside it, into the few flat lists that the views show.

import { readDownload } from "./cluster/downloads.js";
import { readInstances } from "./cluster/instances.js";
import { variant } from "./cluster/json.js";
import { readLink, readNodes } from "./cluster/nodes.js";

export { hasFiles, progressOf } from "./cluster/downloads.js";
export { readLayout } from "./cluster/instances.js";
export { makesImages } from "./cluster/json.js";

/** @typedef {import("./store.js").Json} Json */
/** @typedef {import("./cluster/downloads.js").Download} Download */
/** @typedef {import("./cluster/instances.js").Instance} Instance */
/** @typedef {import("./cluster/instances.js").Rank} Rank */
/** @typedef {import("./cluster/instances.js").Status} Status */
/** @typedef {import("./cluster/nodes.js").Link} Link */
/** @typedef {import("./cluster/nodes.js").Machine} Machine */
/** @typedef {{ time: string, level: "info" | "warning", kind: string, message: string }} Happening */
/**
 * @typedef {object} Cluster
 * @property {Machine[]} nodes
 * @property {Link[]} links
 * @property {Instance[]} instances
 * @property {Download[]} downloads
 * @property {{ linkId: string, prefillInstances: string[], decodeInstances: string[] }[]} instanceLinks
 * @property {Map<string, Json>} cards Those of the models that have an instance or a download.
 * @property {string[]} warnings
 * @property {Happening[]} history The oldest first.
 */

export const SOURCES = ["state", "v1/cluster", "node_id", "v1/instances", "v1/cluster/history"];

/**
 * @param {any[]} answers One for each of `SOURCES`.
 * @returns {Cluster}
 */
export function readCluster([state, summary, self, { instances: listings }, { history }]) {
  const nodes = readNodes(state, summary, self);
  const downloads = nodes.flatMap((node) =>
    (state.downloads[node.id] ?? []).map((/** @type {Json} */ it) => readDownload(node, it)),
  );
  const instances = readInstances(state, listings, nodes, downloads);
  const isPaused = (/** @type {Json} */ { kind, subject }) =>
    kind === "instance_failed" &&
    instances.find(({ id }) => id === subject)?.status.tone === "still";
  /** @type {Json[]} */
  const warnings = summary.warning_details;
  const links = nodes.flatMap((a, i) => nodes.slice(i + 1).flatMap((b) => readLink(state, a, b)));
  return {
    nodes,
    links,
    downloads,
    cards: readCards(state),
    instances,
    instanceLinks: Object.values(state.instanceLinks),
    warnings: warnings.filter((it) => !isPaused(it)).map(({ message }) => message),
    history,
  };
}

/** @param {Json} state */
function readCards(state) {
  const fieldsOf = (/** @type {any} */ union) => variant(union)[1];
  const downloads = Object.values(state.downloads).flat().map(fieldsOf);
  const instances = Object.values(state.instances).map(fieldsOf);
  const shards = [
    ...downloads.map((it) => it.shardMetadata),
    ...instances.flatMap((it) => Object.values(it.shardAssignments.runnerToShard)),
  ];
  return new Map(shards.map(fieldsOf).map(({ modelCard }) => [modelCard.modelId, modelCard]));
}

/**
 * The models that can answer without a download: those with an instance come first.
 * @param {Cluster} cluster
 */
export function availableModels({ instances, downloads }) {
  const complete = downloads.filter((download) => download.kind === "complete");
  return [...new Set([...instances, ...complete].map(({ model }) => model))];
}
