// The nodes, and the links between them.

/** @typedef {import("../store.js").Json} Json */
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

/**
 * @param {Json} state
 * @param {Json} summary
 * @param {string} self
 * @returns {Machine[]}
 */
export function readNodes(state, summary, self) {
  const ids = [...new Set([...summary.nodes, ...state.topology.nodes])].sort();
  return ids.map((id, index) => ({
    ...readNode(state, id),
    name: summary.names[id] ?? id.slice(0, 8),
    colour: `var(--node-${index % COLOURS})`,
    roles: [id === self && "this node", id === summary.master && "master"].filter(
      (it) => it !== false,
    ),
  }));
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
export function readLink(state, a, b) {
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
 * @param {string} id
 * @returns {Machine}
 */
export function departed(id) {
  const unknown = { chip: "", backend: "", load: 0, watts: 0, freeDisk: 0, readSpeed: 0 };
  const name = `${id.slice(0, 8)} (gone)`;
  return { id, name, colour: "var(--muted)", isWorker: true, roles: [], memory: null, ...unknown };
}
