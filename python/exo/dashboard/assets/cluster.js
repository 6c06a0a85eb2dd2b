// Reads `/state` into the few flat lists that the views show.

/** @typedef {import("./store.js").Json} Json */
/**
 * @typedef {object} Machine
 * @property {string} id
 * @property {string} name No other node has it.
 * @property {string} colour
 * @property {boolean} isWorker
 * @property {string[]} roles
 * @property {string} chip
 * @property {string} backend
 * @property {{ total: number, used: number } | null} memory
 * @property {number} load From 0 to 1.
 * @property {number} watts
 * @property {number} freeDisk
 * @property {number} readSpeed
 */
/**
 * @typedef {object} Link
 * @property {[Machine, Machine]} ends
 * @property {string} kind
 * @property {number} bytesPerSecond 0 until it has been measured.
 * @property {number} roundTripMs
 */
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
/** @typedef {{ label: string, tone: "good" | "busy" | "bad", fraction?: number, detail?: string }} Status */
/** @typedef {{ node: Machine, runner: string, part: string, share: number }} Rank */
/** @typedef {{ model: string, kind: string, stages: number, ranks: Rank[] }} Layout */
/**
 * @typedef {object} Instance
 * @property {string} id
 * @property {string} model
 * @property {string} kind
 * @property {number} stages Of its pipeline, or of each of its two.
 * @property {(Rank & { status: Status })[]} ranks
 * @property {Status} status
 */
/**
 * @typedef {object} Cluster
 * @property {Machine[]} nodes
 * @property {Link[]} links
 * @property {Instance[]} instances
 * @property {Download[]} downloads
 * @property {{ linkId: string, prefillInstances: string[], decodeInstances: string[] }[]} instanceLinks
 * @property {Map<string, Json>} cards Those of the models that have an instance or a download.
 * @property {string[]} warnings
 */

const COLOURS = 6;
/** In order of preference. */
const BACKENDS = { MlxMetal: "Metal", MlxCuda: "CUDA", MlxCpu: "CPU" };
/** @type {Record<string, string>} */
const INTERFACES = {
  wifi: "Wi-Fi",
  ethernet: "Ethernet",
  maybe_ethernet: "Ethernet",
  thunderbolt: "Thunderbolt",
};
/** @type {Record<string, Download["kind"]>} */
const DOWNLOADS = {
  DownloadPending: "paused",
  DownloadOngoing: "running",
  DownloadCompleted: "complete",
  DownloadFailed: "failed",
};

/**
 * The tag and the fields of a one-key object such as `{"RunnerIdle": {}}`.
 * @param {Json} union
 * @returns {[string, Json]}
 */
function variant(union) {
  return Object.entries(union)[0];
}

/**
 * @param {Json} state
 * @param {Json} summary
 * @param {string} self
 * @returns {Cluster}
 */
export function readCluster(state, summary, self) {
  const ids = [...new Set([...summary.nodes, ...state.topology.nodes])].sort();
  const names = ids.map((id) => state.nodeIdentities[id]?.friendlyName ?? "Node");
  const nodes = ids.map((id, index) => {
    const isShared = names.filter((name) => name === names[index]).length > 1;
    return {
      ...readNode(state, id),
      name: isShared ? `${names[index]} ${id.slice(0, 4)}` : names[index],
      colour: `var(--node-${index % COLOURS})`,
      roles: [id === self && "this node", id === summary.master && "master"].filter(
        (it) => it !== false,
      ),
    };
  });
  const downloads = nodes.flatMap((node) =>
    (state.downloads[node.id] ?? []).map((/** @type {Json} */ it) => readDownload(node, it)),
  );
  const placed = Object.entries(state.instances).map(([id, instance]) =>
    readInstance(id, readLayout(instance, nodes), state.runners, downloads),
  );
  /** @type {Instance[]} */
  const waiting = Object.entries(state.waitingInstances ?? {}).map(([id, { modelId, reason }]) => {
    const status = /** @type {Status} */ ({ label: "Waiting", tone: "busy", detail: reason });
    return { id, model: modelId, kind: "", stages: 0, ranks: [], status };
  });
  const links = nodes.flatMap((a, i) => nodes.slice(i + 1).flatMap((b) => readLink(state, a, b)));
  return {
    nodes,
    links,
    downloads,
    cards: readCards(state),
    instances: [...placed, ...waiting],
    instanceLinks: Object.values(state.instanceLinks),
    warnings: summary.warnings,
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

/** @param {string[]} tasks A card's. */
export function makesImages(tasks) {
  return tasks.includes("TextToImage") || tasks.includes("ImageToImage");
}

/**
 * @param {Json} state
 * @param {string} id
 * @returns {Omit<Machine, "name" | "colour" | "roles">}
 */
function readNode(state, id) {
  const [memory, system] = [state.nodeMemory[id], state.nodeSystem[id] ?? {}];
  const chip = state.nodeIdentities[id]?.chipId ?? "Unknown";
  const backend = Object.entries(BACKENDS).find(([it]) => state.nodeBackends[id]?.includes(it));
  const total = memory?.ramTotal.inBytes;
  return {
    id,
    isWorker: state.topology.nodes.includes(id),
    chip: chip === "Unknown" ? "" : chip,
    backend: backend?.[1] ?? "",
    memory: total ? { total, used: Math.max(total - memory.ramAvailable.inBytes, 0) } : null,
    load: Math.max(system.gpuUsage ?? 0, system.pcpuUsage ?? 0),
    watts: system.sysPower ?? 0,
    freeDisk: state.nodeDisk[id]?.available.inBytes ?? 0,
    readSpeed: state.nodeCompute?.[id]?.bytesPerSecond ?? 0,
  };
}

/**
 * The fastest way between two nodes, if there is one.
 * @param {Json} state
 * @param {Machine} a
 * @param {Machine} b
 * @returns {Link[]}
 */
function readLink(state, a, b) {
  const ways = [
    [a.id, b.id],
    [b.id, a.id],
  ];
  const edges = ways.flatMap(([from, to]) => state.topology.connections[from]?.[to] ?? []);
  if (!edges.length) return [];
  const [best] = ways
    .flatMap(
      ([from, to]) =>
        state.nodeLinks?.[from]?.filter((/** @type {Json} */ it) => it.sink === to) ?? [],
    )
    .sort((x, y) => y.bytesPerSecond - x.bytesPerSecond || x.roundTripUs - y.roundTripUs);
  const typeAt = (/** @type {Json} */ { sink, ip }) =>
    state.nodeNetwork[sink]?.interfaces.find(
      (/** @type {Json} */ it) => it.ipAddress.split("%")[0] === ip,
    )?.interfaceType;
  const isLocal = /^(127\.|::1$)/.test(best?.ip);
  const socket = isLocal ? "Same machine" : ((best && INTERFACES[typeAt(best)]) ?? "Network");
  return [
    {
      ends: [a, b],
      kind: edges.some((edge) => edge.sourceRdmaIface) ? "RDMA" : socket,
      bytesPerSecond: best?.bytesPerSecond ?? 0,
      roundTripMs: (best?.roundTripUs ?? 0) / 1000,
    },
  ];
}

/**
 * @param {Machine} node
 * @param {Json} download
 * @returns {Download}
 */
function readDownload(node, download) {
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
 * @returns {Machine}
 */
function departed(id) {
  const unknown = { chip: "", backend: "", load: 0, watts: 0, freeDisk: 0, readSpeed: 0 };
  const name = `${id.slice(0, 8)} (gone)`;
  return { id, name, colour: "var(--muted)", isWorker: true, roles: [], memory: null, ...unknown };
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
    return { label: "Downloading", tone: "busy", fraction: download.done / (download.total || 1) };
  }
  if (tag === "RunnerFailed") return { label: "Failed", tone: "bad", detail: fields.errorMessage };
  if (download?.kind === "failed") return { label: "Failed", tone: "bad", detail: download.error };
  if (tag === "RunnerLoading") {
    const fraction = fields.layersLoaded / (fields.totalLayers || 1);
    return { label: "Loading", tone: "busy", fraction };
  }
  return { label: tag.startsWith("RunnerShut") ? "Stopping" : "Starting", tone: "busy" };
}

/**
 * The models that can answer without a download: those with an instance come first.
 * @param {Cluster} cluster
 */
export function availableModels({ instances, downloads }) {
  const complete = downloads.filter((download) => download.kind === "complete");
  return [...new Set([...instances, ...complete].map(({ model }) => model))];
}
