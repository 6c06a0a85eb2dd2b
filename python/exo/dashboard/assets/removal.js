// Stopping and deleting: what the user is told will go, and the requests that make it go.

import { remove, route } from "./api.js";
import { hasFiles } from "./cluster.js";
import { bytes, listed, shortName } from "./format.js";

/** @typedef {import("./cluster.js").Cluster} Cluster */
/** @typedef {import("./cluster.js").Download} Download */
/** @typedef {import("./cluster.js").Instance} Instance */
/** @typedef {import("./widgets.js").Removal} Removal */

/** @param {Instance[]} instances */
function where(instances) {
  const names = new Set(instances.flatMap(({ ranks }) => ranks.map(({ node }) => node.name)));
  return names.size ? ` on ${listed([...names])}` : "";
}

/** @param {Instance[]} instances */
async function stop(instances) {
  for (const { id } of instances) await remove(route`instance/${id}`);
}

/**
 * @param {Instance} instance
 * @param {Cluster} cluster
 * @returns {Removal}
 */
export function stopping(instance, { instanceLinks }) {
  const { id, model, status } = instance;
  const isLinked = instanceLinks.some((it) =>
    [...it.prefillInstances, ...it.decodeInstances].includes(id),
  );
  const details = [
    status.tone === "good" && "It is unloaded, even in the middle of a reply.",
    isLinked && "Its link with the other instance ends.",
    "Its files stay on disk.",
  ];
  const text = `Stop ${shortName(model)}${where([instance])}?`;
  return { text, action: "Stop", details, work: () => stop([instance]) };
}

/**
 * @param {Instance[]} instances Those that need the files.
 * @param {Download[]} downloads
 */
function losses(instances, downloads) {
  const files = downloads.filter(hasFiles).map(({ node, kind, done, total, readOnly }) => {
    if (readOnly) return `The copy on ${node.name} is in a read-only folder, and stays.`;
    if (kind === "complete") return `${bytes(total)} is deleted from ${node.name}.`;
    const end = kind === "running" ? "is cancelled and deleted" : "is deleted";
    return `The download on ${node.name}${done ? `, at ${bytes(done)},` : ""} ${end}.`;
  });
  return [...instances.map((it) => `${shortName(it.model)} is stopped${where([it])}.`), ...files];
}

/**
 * A model's instances, and those of its adapters.
 * @param {string} model
 * @param {Cluster} cluster
 */
function usersOf(model, { instances, cards }) {
  return instances.filter((it) => [it.model, cards.get(it.model)?.adapterBase].includes(model));
}

/**
 * @param {Download} download
 * @param {Cluster} cluster
 * @returns {Removal}
 */
export function deletingFrom(download, cluster) {
  const { model, node } = download;
  const users = usersOf(model, cluster).filter((it) => it.ranks.some((rank) => rank.node === node));
  const work = async () => {
    await remove(route`v1/downloads/${model}?node_id=${node.id}`);
    await stop(users);
  };
  const text = `Delete ${shortName(model)} from ${node.name}?`;
  return { text, action: "Delete", details: losses(users, [download]), work };
}

/**
 * @param {string} model
 * @param {Cluster} cluster
 * @returns {Removal}
 */
export function deletingEverywhere(model, cluster) {
  const users = usersOf(model, cluster);
  const downloads = cluster.downloads.filter((it) => it.model === model);
  const work = async () => {
    await remove(route`v1/downloads/${model}`);
    // The node stops them only if it finds files to delete.
    await stop(users);
  };
  const text = `Delete ${shortName(model)} from every node?`;
  return { text, action: "Delete", details: losses(users, downloads), work };
}

/**
 * The files go with the card, since nothing would list them afterwards.
 * @param {string} model
 * @param {Cluster} cluster
 * @returns {Removal}
 */
export function uncataloguing(model, cluster) {
  const { details, work: deleteFiles } = deletingEverywhere(model, cluster);
  const work = async () => {
    await deleteFiles();
    await remove(route`models/custom/${model}`);
  };
  const text = `Remove ${shortName(model)} from the catalogue?`;
  const said = details.some(Boolean) ? details : ["No node has its files."];
  return { text, action: "Remove", details: said, work };
}
