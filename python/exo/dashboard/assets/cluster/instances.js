// Where each instance is, and how far it has come.

import { progressOf } from "./downloads.js";
import { makesImages, variant } from "./json.js";
import { departed } from "./nodes.js";

/** @typedef {import("../store.js").Json} Json */
/** @typedef {import("./nodes.js").Machine} Machine */
/** @typedef {import("./downloads.js").Download} Download */
/** @typedef {{ label: string, tone: "good" | "busy" | "still" | "bad", fraction?: number, detail?: string }} Status */
/** @typedef {{ node: Machine, runner: string, part: string, share: number }} Rank */
/** @typedef {{ model: string, kind: string, stages: number, ranks: Rank[] }} Layout */
/**
 * @typedef {object} Listing What `/v1/instances` adds to the state.
 * @property {string} id
 * @property {number | null} memory_bytes
 * @property {number | null} context_length
 * @property {boolean} on_demand
 * @property {string | null} expires_at
 */
/**
 * @typedef {object} Instance
 * @property {string} id
 * @property {string} model
 * @property {string} kind
 * @property {number} stages Of its pipeline, or of each of its two.
 * @property {(Rank & { status: Status })[]} ranks
 * @property {Status} status
 * @property {Listing} [listing] Unset for a moment after it is made.
 */

/**
 * Those that are placed, and then those that wait for a place.
 * @param {Json} state
 * @param {Listing[]} listings
 * @param {Machine[]} nodes
 * @param {Download[]} downloads
 * @returns {Instance[]}
 */
export function readInstances(state, listings, nodes, downloads) {
  const placed = Object.entries(state.instances).map(([id, instance]) =>
    readInstance(id, readLayout(instance, nodes), state.runners, downloads),
  );
  /** @type {Instance[]} */
  const waiting = Object.entries(state.waitingInstances ?? {}).map(([id, { modelId, reason }]) => {
    const status = /** @type {Status} */ ({ label: "Waiting", tone: "busy", detail: reason });
    return { id, model: modelId, kind: "", stages: 0, ranks: [], status };
  });
  return [...placed, ...waiting].map((it) => ({
    ...it,
    listing: listings.find(({ id }) => id === it.id),
  }));
}

/**
 * Which part of the model each node has, in an instance or a preview of one.
 * @param {Json} instance
 * @param {Machine[]} nodes
 * @returns {Layout}
 */
export function readLayout(instance, nodes) {
  const [transport, { shardAssignments }] = variant(instance);
  const { modelId, nodeToRunner, runnerToShard } = shardAssignments;
  const shards = Object.entries(nodeToRunner)
    .map(([id, runner]) => {
      const [tag, shard] = variant(runnerToShard[runner]);
      return { id, runner, shard, isTensor: tag === "TensorShardMetadata" };
    })
    .sort((a, b) => a.shard.deviceRank - b.shard.deviceRank);
  const isHalved = "cfgRank" in shards[0].shard;
  const ranks = shards.map(({ id, runner, shard, isTensor }) => {
    const node = nodes.find((it) => it.id === id) ?? departed(id);
    if (!isTensor) {
      const share = (shard.endLayer - shard.startLayer) / shard.nLayers / (isHalved ? 2 : 1);
      const unit = makesImages(shard.modelCard.tasks) ? "blocks" : "layers";
      const half = isHalved ? (shard.cfgRank ? "negative prompt, " : "prompt, ") : "";
      const part = `${half}${unit} ${shard.startLayer + 1}–${shard.endLayer}`;
      return { node, runner, share, part };
    }
    /** @type {number[]} */
    const shares = shard.tensorShares ?? shards.map(() => 1);
    const [own, all] = [shares[shard.deviceRank], shares.reduce((sum, it) => sum + it)];
    return { node, runner, share: own / all, part: `${own}/${all} of every layer` };
  });
  const split = shards[0].isTensor ? "Tensor split" : isHalved ? "CFG on two halves" : "Pipeline";
  const stages = shards[0].isTensor ? 1 : ranks.length / (isHalved ? 2 : 1);
  const over = transport === "MlxJacclInstance" ? " over RDMA" : "";
  return { model: modelId, ranks, stages, kind: ranks.length === 1 ? "One node" : split + over };
}

/**
 * @param {string} id
 * @param {Layout} layout
 * @param {Json} runners
 * @param {Download[]} downloads
 * @returns {Instance}
 */
function readInstance(id, { model, kind, stages, ranks: laidOut }, runners, downloads) {
  const ranks = laidOut.map((rank) => {
    const download = downloads.find((it) => it.node === rank.node && it.model === model);
    return { ...rank, status: readStatus(runners[rank.runner], download) };
  });
  const statuses = ranks.map((rank) => rank.status);
  const worst =
    statuses.find(({ tone }) => tone === "still") ??
    statuses.find(({ tone }) => tone === "bad") ??
    statuses.find(({ label }) => label === "Downloading") ??
    statuses.find(({ tone }) => tone === "busy");
  return { id, model, kind, stages, ranks, status: worst ?? statuses[0] };
}

/**
 * @param {Json | undefined} runner
 * @param {Download | undefined} download
 * @returns {Status}
 */
function readStatus(runner, download) {
  const [tag, fields] = variant(runner ?? { RunnerIdle: {} });
  if (tag === "RunnerReady") return { label: "Ready", tone: "good" };
  if (tag === "RunnerRunning") return { label: "Generating", tone: "good" };
  if (download?.kind === "running") {
    return { label: "Downloading", tone: "busy", fraction: progressOf(download) };
  }
  // A pause fails the runner, which starts again when the download does.
  const isCancelled = /^the download of .* was cancelled/i.test(fields.errorMessage ?? "");
  if (download?.kind === "paused" && (isCancelled || (tag === "RunnerIdle" && download.done))) {
    const detail = "It loads once its download is resumed.";
    return { label: "Paused", tone: "still", fraction: progressOf(download), detail };
  }
  if (tag === "RunnerFailed") return { label: "Failed", tone: "bad", detail: fields.errorMessage };
  if (download?.kind === "failed") return { label: "Failed", tone: "bad", detail: download.error };
  if (tag === "RunnerLoading") {
    const fraction = fields.layersLoaded / (fields.totalLayers || 1);
    return { label: "Loading", tone: "busy", fraction };
  }
  return { label: tag.startsWith("RunnerShut") ? "Stopping" : "Starting", tone: "busy" };
}
