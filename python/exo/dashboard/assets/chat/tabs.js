// Messages between this origin's tabs. Unlike Web Locks, they also exist on plain HTTP.

/** @type {Map<string, (data: any) => unknown>} */
const listeners = new Map();

/** @type {BroadcastChannel | undefined} */
let channel;
try {
  channel = new BroadcastChannel("exo-chat-1");
  channel.onmessage = ({ data }) => listeners.get(data.kind)?.(data.data);
} catch {
  // Storage is forbidden, so the tabs have nothing in common.
}

/**
 * @param {string} kind
 * @param {unknown} [data]
 */
export function tellTabs(kind, data) {
  channel?.postMessage({ kind, data });
}

/**
 * @param {string} kind
 * @param {(data: any) => unknown} listener
 */
export function onTold(kind, listener) {
  listeners.set(kind, listener);
}
