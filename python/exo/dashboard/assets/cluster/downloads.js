// What each node has of each model.

import { variant } from "./json.js";

/** @typedef {import("../store.js").Json} Json */
/** @typedef {import("./nodes.js").Machine} Machine */
/**
 * @typedef {object} Download
 * @property {Machine} node
 * @property {string} model
 * @property {"paused" | "running" | "complete" | "failed"} kind
 * @property {number} done
 * @property {number} total
 * @property {number} speed
 * @property {number} etaMs
 * @property {string} error
 * @property {boolean} readOnly
 */

/** @type {Record<string, Download["kind"]>} */
const DOWNLOADS = {
  DownloadPending: "paused",
  DownloadOngoing: "running",
  DownloadCompleted: "complete",
  DownloadFailed: "failed",
};

/**
 * @param {Machine} node
 * @param {Json} download
 * @returns {Download}
 */
export function readDownload(node, download) {
  const [tag, fields] = variant(download);
  const progress = fields.downloadProgress ?? fields;
  return {
    node,
    model: variant(fields.shardMetadata)[1].modelCard.modelId,
    kind: DOWNLOADS[tag],
    done: progress.downloaded?.inBytes ?? 0,
    total: progress.total?.inBytes ?? 0,
    speed: progress.speed ?? 0,
    etaMs: progress.etaMs ?? 0,
    error: fields.errorMessage ?? "",
    readOnly: fields.readOnly ?? false,
  };
}

/** A deleted model stays in the state, as paused with nothing done. @param {Download} download */
export function hasFiles({ kind, done }) {
  return kind !== "paused" || done > 0;
}

/** From 0 to 1. @param {Download} download */
export function progressOf({ done, total }) {
  return done / (total || 1);
}
