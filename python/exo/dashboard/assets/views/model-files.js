// A model's files on each node, and the ways to fetch and delete them.

import { call } from "../api.js";
import { hasFiles, progressOf } from "../cluster.js";
import { h } from "../dom.js";
import { bytes, duration, joined } from "../format.js";
import { deletingEverywhere, deletingFrom, uncataloguing } from "../removal.js";
import { action, bar, destructive, nodeName, sentence } from "../widgets.js";

/** @typedef {import("../cluster.js").Cluster} Cluster */
/** @typedef {import("../cluster.js").Download} Download */
/** @typedef {import("../cluster.js").Machine} Machine */

/**
 * @param {import("../store.js").Json} model
 * @param {Cluster} cluster
 */
export function modelFiles({ id, is_custom }, cluster) {
  const copies = cluster.downloads.filter((it) => it.model === id && hasFiles(it));
  const deletable = copies.filter(({ readOnly }) => !readOnly);
  // A folder that cannot be deleted keeps its own model listed.
  const isRemovable = is_custom && deletable.length === copies.length;
  const rows = cluster.nodes
    .map((node) => ({ node, copy: copies.find((it) => it.node === node) }))
    .filter(({ node, copy }) => node.isWorker || copy)
    .map(({ node, copy }) => row(id, node, copy, cluster));
  const removals = [
    deletable.length > 1 &&
      destructive("Delete from every node", `delete ${id}`, deletingEverywhere(id, cluster)),
    isRemovable &&
      destructive("Remove from the catalogue", `forget ${id}`, uncataloguing(id, cluster)),
  ];
  return h(
    "section.stack",
    {},
    h("h3", {}, "Files"),
    h("ul.stack", {}, rows),
    removals.some(Boolean) && h("div.row", {}, removals),
  );
}

/** @param {Download} download */
function describe({ kind, done, total, speed, etaMs, error, readOnly }) {
  const part = `${bytes(done)} of ${bytes(total)}`;
  if (kind === "failed") return h("span.error", {}, sentence(error));
  if (kind === "complete") return joined(bytes(total), readOnly && "in a read-only folder");
  if (kind === "paused") return `Paused at ${part}`;
  return joined(part, speed && `${bytes(speed)}/s`, etaMs && `${duration(etaMs)} left`);
}

/**
 * @param {string} model
 * @param {Machine} node
 * @param {Download | undefined} copy
 * @param {Cluster} cluster
 */
function row(model, node, copy, cluster) {
  const isLoaded = cluster.instances.some(
    (it) =>
      it.model === model && it.ranks.some((own) => own.node === node && own.status.tone === "good"),
  );
  const absence = isLoaded ? "Deleted, but in memory until it is stopped" : "No files here";
  const verb = copy
    ? { running: "Pause", paused: "Resume", failed: "Retry", complete: "" }[copy.kind]
    : "Download";
  return h(
    "li.gauge",
    { key: node.id, style: { "--fill": node.colour } },
    h(
      "div.row.apart",
      {},
      h("span.row", {}, nodeName(node), h("span.muted", {}, copy ? describe(copy) : absence)),
      h(
        "div.row",
        {},
        verb && fetchButton(verb, model, node),
        copy &&
          !copy.readOnly &&
          destructive("Delete", `delete ${model} ${node.id}`, deletingFrom(copy, cluster), {
            "aria-label": `Delete on ${node.name}`,
          }),
      ),
    ),
    copy?.kind === "running" && bar(`Downloading on ${node.name}`, progressOf(copy)),
  );
}

/**
 * @param {string} verb
 * @param {string} modelId
 * @param {Machine} node
 */
function fetchButton(verb, modelId, node) {
  const path = verb === "Pause" ? "download/cancel" : "download/start";
  const work = () => call("POST", path, { targetNodeId: node.id, modelId });
  return action(verb, `${path} ${modelId} ${node.id}`, work, {
    "aria-label": `${verb} on ${node.name}`,
  });
}
