// The replies that are being written, in this tab or another. The database has such a reply as
// stopped, which is what it will be if its tab dies; only that tab can say that it goes on.

import { redraw, redrawPaced } from "../store.js";
import { refresh } from "./history.js";
import { onTold, tellTabs } from "./tabs.js";

/**
 * @typedef {object} Progress
 * @property {string} conversation
 * @property {import("./records.js").Message} message
 * @property {{ processed_tokens: number, total_tokens: number }} [prefill]
 */

const ASK_MS = 1000;
/** Questions are counted, not seconds, since a tab in the background has slow timers. */
const MAX_UNANSWERED = 10;

/** This tab's, by message. @type {Map<string, Progress & { stop: () => void }>} */
export const own = new Map();
/** @type {Map<string, Progress & { unanswered: number }>} */
const others = new Map();

/**
 * There are two only if two tabs sent at the same moment.
 * @param {string} id
 * @returns {Progress[]}
 */
export function repliesIn(id) {
  return [...own.values(), ...others.values()].filter((it) => it.conversation === id);
}

/** @param {string} id */
export function isAnswering(id) {
  return repliesIn(id).length > 0;
}

/** @param {string} id */
export function stopReplies(id) {
  stopOwn(id);
  tellTabs("stop", id);
}

/** @param {string} id */
function stopOwn(id) {
  for (const it of own.values()) if (it.conversation === id) it.stop();
}

/** @param {Progress} progress */
export function announce({ conversation, message, prefill }) {
  tellTabs("writing", { conversation, message: { ...message, tokens: undefined }, prefill });
}

/** @param {Progress} progress */
export function announceEnd({ message }) {
  tellTabs("ended", message.id);
}

/** @param {string} messageId */
async function drop(messageId) {
  const id = others.get(messageId)?.conversation;
  if (id === undefined) return;
  await refresh({ id, hasBody: true });
  others.delete(messageId);
  redraw();
}

function ask() {
  if (others.size) tellTabs("ask");
  for (const [id, it] of others) if (++it.unanswered === MAX_UNANSWERED) drop(id);
}

onTold("ask", () => own.forEach(announce));
onTold("stop", stopOwn);
onTold("ended", drop);
onTold("writing", (/** @type {Progress} */ progress) => {
  others.set(progress.message.id, { ...progress, unanswered: 0 });
  redrawPaced();
});
setInterval(ask, ASK_MS);
tellTabs("ask");
