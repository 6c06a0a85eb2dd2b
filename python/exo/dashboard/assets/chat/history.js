// Conversations, in this browser alone. Each has a key of its own, so that two tabs cannot
// overwrite each other's.

import { notify, redraw } from "../store.js";

/**
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string[]} [pictures] Data URLs.
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {string} [ending] The finish reason, or `stopped`.
 * @property {string} [error]
 * @property {{ tokens: number, tokensPerSecond: number, firstTokenMs: number }} [stats]
 */
/** @typedef {{ version: number, id: string, model: string, updated: number, messages: Message[] }} Conversation */

const PREFIX = "exo.conversation.";
const VERSION = 1;

/** @type {Map<string, Conversation>} */
const known = new Map();

/** What cannot be read, such as a later version's, is left as it is. @param {string} key */
function read(key) {
  const id = key.slice(PREFIX.length);
  known.delete(id);
  try {
    const found = JSON.parse(localStorage.getItem(key) ?? "");
    const isText = (/** @type {Message} */ message) => typeof message.content === "string";
    if (found.version === VERSION && found.messages.every(isText)) known.set(id, { ...found, id });
  } catch {}
}

try {
  Object.keys(localStorage)
    .filter((key) => key.startsWith(PREFIX))
    .forEach(read);
} catch {
  // Storage is forbidden, which saving will report.
}

addEventListener("storage", ({ key }) => {
  if (key?.startsWith(PREFIX)) read(key);
  redraw();
});

/** The latest first. */
export function conversations() {
  return [...known.values()].sort((a, b) => b.updated - a.updated);
}

/** @param {string} id */
export function conversation(id) {
  return known.get(id);
}

/**
 * @param {string} model
 * @returns {Conversation}
 */
export function newConversation(model) {
  // randomUUID exists only on HTTPS and localhost.
  const id = [...crypto.getRandomValues(new Uint32Array(2))].map((it) => it.toString(36)).join("");
  return { version: VERSION, id, model, updated: 0, messages: [] };
}

/** @param {Conversation} changed */
export function save(changed) {
  changed.updated = Date.now();
  known.set(changed.id, changed);
  try {
    localStorage.setItem(PREFIX + changed.id, JSON.stringify(changed));
  } catch {
    notify(
      "This conversation will be lost when the page closes: the browser's storage is full or forbidden. Deleting older ones makes room.",
    );
  }
}

/** @param {string} id */
export function forget(id) {
  known.delete(id);
  try {
    localStorage.removeItem(PREFIX + id);
  } catch {
    // Then it was never stored.
  }
}
