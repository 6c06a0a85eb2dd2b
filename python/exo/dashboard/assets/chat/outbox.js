// Changes on their way to the database. One that fails stays here, and is tried again.

import { redraw } from "../store.js";
import { describe, write } from "./database.js";
import { record, release, wasTaken } from "./journal.js";
import { combined, messagesOf } from "./records.js";
import { tellTabs } from "./tabs.js";

/** @typedef {import("./records.js").Change} Change */

const RETRY_MS = 5000;

/** One for each conversation, so that one which does not fit holds up no other. @type {Map<string, Change>} */
const waiting = new Map();
/** @type {Change | undefined} */
let writing;
/** @type {Promise<void> | undefined} */
let flushing;
let isAsked = false;
let retryTimer = 0;
let fault = "";

/** Why the last try failed; empty if it did not. */
export function saveFault() {
  return fault;
}

/** At most one for each conversation. */
export function unsaved() {
  const all = new Map(waiting);
  if (writing) all.set(writing.id, combined(writing, all.get(writing.id) ?? writing));
  return [...all.values()];
}

/** @param {Change} change */
export function enqueue(change) {
  waiting.set(change.id, combined(waiting.get(change.id), change));
  return flush();
}

/** Resolves once every change has been tried. */
export function flush() {
  isAsked = true;
  return (flushing ??= Promise.resolve().then(drain));
}

async function drain() {
  clearTimeout(retryTimer);
  while (isAsked) {
    isAsked = false;
    const before = fault;
    fault = await tryEach();
    if (fault !== before) redraw();
  }
  flushing = undefined;
  if (waiting.size) retryTimer = setTimeout(flush, RETRY_MS);
}

async function tryEach() {
  let failure = "";
  // Deletions go first, since they make room.
  const all = [...waiting.values()].sort((a, b) => Number(!a.deleted) - Number(!b.deleted));
  for (const { id } of all) {
    const change = (writing = waiting.get(id));
    if (!change) continue;
    waiting.delete(id);
    try {
      await write(change);
      if (!waiting.has(id)) release(id);
      const hasBody = Boolean(messagesOf(change).length || change.unsent);
      if (!change.isCheckpoint) tellTabs("saved", { id, hasBody });
    } catch (error) {
      failure = describe(error);
      waiting.set(id, combined(change, waiting.get(id) ?? change));
    }
    writing = undefined;
  }
  return failure;
}

/** For a page that is closing. Returns what each conversation's changes will outlast. */
export function keepUnsaved() {
  return unsaved().map(record);
}

addEventListener("pagehide", keepUnsaved);
addEventListener("beforeunload", (event) => {
  const kept = keepUnsaved();
  // A page is not told whether it is being reloaded or closed.
  if (kept.includes("nothing") || (fault && kept.includes("reload"))) event.preventDefault();
});
// Back from the browser's cache of pages, what another tab has since saved may be out of date.
addEventListener("pageshow", ({ persisted }) => {
  if (!persisted) return;
  for (const id of [...waiting.keys()].filter(wasTaken)) {
    waiting.delete(id);
    release(id);
  }
});
