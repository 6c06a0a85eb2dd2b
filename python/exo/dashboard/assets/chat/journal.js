// Changes that were not yet saved when their page closed. A closing page cannot wait for
// IndexedDB, so it leaves them in Web Storage, for the next page or another tab to save.

import { newId } from "./records.js";

/** @typedef {import("./records.js").Change} Change */
/** @typedef {{ storage: Storage, key: string, text: string }} Entry */

export const JOURNAL_PREFIX = "exo.unsaved.";
const VERSION = 1;
const PAGE = newId();

/** The entries that this page has written or taken on, by conversation. @type {Map<string, Entry[]>} */
const held = new Map();

/** The second has room of its own, and outlasts a reload. */
function storages() {
  try {
    return [localStorage, sessionStorage];
  } catch {
    return [];
  }
}

/** @param {Entry} entry */
function isThere({ storage, key, text }) {
  return storage.getItem(key) === text;
}

/** @param {Entry} entry */
function remove(entry) {
  if (isThere(entry)) entry.storage.removeItem(entry.key);
}

/** Removes a conversation's entries, once their changes are safe elsewhere. @param {string} id */
export function release(id) {
  held.get(id)?.forEach(remove);
  held.delete(id);
}

/**
 * @param {Change} change All that is unsaved of its conversation.
 * @returns {"close" | "reload" | "nothing"} What it will outlast.
 */
export function record(change) {
  const key = `${JOURNAL_PREFIX}${PAGE}.${change.id}`;
  // What was migrated is still where it came from.
  const entry = { version: VERSION, at: Date.now(), change: { ...change, migrated: undefined } };
  const text = JSON.stringify(entry);
  const storage = storages().find((it) => {
    try {
      it.setItem(key, text);
      return true;
    } catch {
      return false;
    }
  });
  if (!storage) return "nothing";
  const isLasting = storage === localStorage;
  const older = held.get(change.id)?.filter((it) => it.storage !== storage || it.key !== key) ?? [];
  // An entry that goes with the tab replaces none that would outlast it.
  const stays = (/** @type {Entry} */ it) => !isLasting && it.storage !== storage;
  older.filter((it) => !stays(it)).forEach(remove);
  held.set(change.id, [...older.filter(stays), { storage, key, text }]);
  return isLasting ? "close" : "reload";
}

/** Whether another tab has saved what this page left of a conversation. @param {string} id */
export function wasTaken(id) {
  return held.get(id)?.every((entry) => !isThere(entry)) ?? false;
}

/**
 * The changes that this page has not seen, oldest first. What cannot be read is left as it is.
 * @returns {Change[]}
 */
export function recover() {
  const found = [];
  for (const storage of storages()) {
    for (const key of Object.keys(storage).filter((it) => it.startsWith(JOURNAL_PREFIX))) {
      const text = storage.getItem(key) ?? "";
      try {
        const { version, at, change } = JSON.parse(text);
        if (version !== VERSION || typeof change.id !== "string") continue;
        const entries = held.get(change.id) ?? [];
        if (entries.some((it) => it.key === key && it.text === text)) continue;
        held.set(change.id, [...entries, { storage, key, text }]);
        found.push({ at, change: { ...change, isCheckpoint: false } });
      } catch {}
    }
  }
  return found.sort((a, b) => a.at - b.at).map(({ change }) => change);
}
