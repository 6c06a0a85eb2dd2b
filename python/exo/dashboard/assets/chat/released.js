// Conversations as the first release kept them, in localStorage. They are copied and not moved, so
// a migration that stops halfway is simply done again, and a tab of that release keeps working.

import { titleFrom } from "./records.js";
import { readMessage } from "./validate.js";

/** @typedef {import("./records.js").Message} Message */

export const RELEASED_PREFIX = "exo.conversation.";
const VERSION = 1;

/** Two 32-bit multiplicative hashes. `crypto.subtle` is absent on plain HTTP. @param {string} text */
function fingerprintOf(text) {
  let [a, b] = [0x811c9dc5, text.length];
  for (let index = 0; index < text.length; index++) {
    const code = text.charCodeAt(index);
    a = Math.imul(a ^ code, 0x01000193);
    b = Math.imul(b ^ code ^ (b >>> 15), 0x5bd1e995);
  }
  return [a, b].map((it) => (it >>> 0).toString(36)).join("-");
}

/**
 * A message's id comes from all that was said up to it. Two tabs therefore write the same records,
 * and whatever an old tab adds or regenerates becomes a new message, beside those that are there.
 * @param {Record<string, any>[]} released
 */
function chained(released) {
  let parent = "";
  return released.map((given, order) => {
    const id = fingerprintOf(parent + JSON.stringify(given));
    const attachments = given.pictures?.map((/** @type {string} */ data) => ({ name: "", data }));
    const message = readMessage({ ...given, id, parent, attachments }, order);
    parent = id;
    return message;
  });
}

/**
 * @param {string} text
 * @param {string} fingerprint
 */
function migrated(text, fingerprint) {
  const { version, model, updated, messages: released } = JSON.parse(text);
  if (version !== VERSION) return undefined;
  const messages = chained(released);
  // That release stores a reply empty as it starts, and again once it has ended.
  const last = messages.at(-1);
  if (last?.role === "assistant" && !(last.content || last.reasoning || last.error)) messages.pop();
  const header = {
    fingerprint,
    title: messages.length ? titleFrom(messages[0]) : "",
    model: String(model ?? ""),
    updated: Number(updated) || 1,
    shown: messages.at(-1)?.id ?? "",
  };
  return { header, messages };
}

/**
 * The changes that bring the database up to date. What cannot be read is left as it is.
 * @param {(id: string) => import("./records.js").Header} headerOf
 * @returns {import("./records.js").Change[]}
 */
export function migrations(headerOf) {
  return releasedIds().flatMap((id) => {
    try {
      const text = localStorage.getItem(RELEASED_PREFIX + id) ?? "";
      const [fingerprint, known] = [fingerprintOf(text), headerOf(id)];
      const found = fingerprint !== known.fingerprint && migrated(text, fingerprint);
      // An old tab has written it again.
      if (found && known.deleted) forgetReleased(id);
      return found && !known.deleted ? [{ id, migrated: found }] : [];
    } catch {
      return [];
    }
  });
}

function releasedIds() {
  try {
    const keys = Object.keys(localStorage).filter((key) => key.startsWith(RELEASED_PREFIX));
    return keys.map((key) => key.slice(RELEASED_PREFIX.length)).filter(Boolean);
  } catch {
    return [];
  }
}

/** @param {string} id */
export function forgetReleased(id) {
  if (releasedIds().includes(id)) localStorage.removeItem(RELEASED_PREFIX + id);
}
