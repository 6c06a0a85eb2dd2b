// This tab's copy of the conversations: what the database holds, with the unsaved changes on top.

import { redraw } from "../store.js";
import { describe, readBody, readHeader, readHeaders } from "./database.js";
import { JOURNAL_PREFIX, recover } from "./journal.js";
import { enqueue, flush, saveFault, unsaved } from "./outbox.js";
import { NEW, blankBody, blankHeader, changeBody, headerAfter, messagesOf } from "./records.js";
import { RELEASED_PREFIX, migrations } from "./released.js";
import { onTold } from "./tabs.js";

/** @typedef {import("./records.js").Body} Body */
/** @typedef {import("./records.js").Change} Change */
/** @typedef {import("./records.js").Header} Header */

const MAX_OPEN_BODIES = 8;
const RETRY_MS = 5000;

/** @type {Map<string, Header>} */
const headers = new Map();
/** The most recently used comes last. @type {Map<string, Body>} */
const bodies = new Map();
/** Those that lack what the database holds. @type {WeakSet<Body>} */
const unread = new WeakSet();
/** @type {Map<string, Promise<Body>>} */
const opening = new Map();
/** @type {((id: string) => void)[]} */
const watchers = [];

let hasTriedListing = false;
let hasListed = false;
let readFault = "";
let retryTimer = 0;
/** @type {Promise<boolean> | undefined} */
let persisting;

export function isReady() {
  return hasTriedListing;
}

/** What is wrong with the storage, for the user; empty if nothing is. */
export function storageFault() {
  if (saveFault()) return `The latest changes are not saved. ${saveFault()}`;
  return readFault && `Stored conversations cannot be read. ${readFault}`;
}

export function retryStorage() {
  return Promise.all([flush(), refreshAll()]);
}

/** The latest first. */
export function conversations() {
  return [...headers.values()].filter(({ id }) => exists(id)).sort((a, b) => b.updated - a.updated);
}

export function unsavedConversations() {
  return unsaved().flatMap(({ id }) => (exists(id) ? [header(id)] : []));
}

/** @param {string} id */
export function exists(id) {
  return id !== NEW && header(id).updated > 0;
}

/** @param {string} id */
export function header(id) {
  return headers.get(id) ?? blankHeader(id);
}

/** Calls `watcher` when a conversation's messages may have changed. @param {(id: string) => void} watcher */
export function watch(watcher) {
  watchers.push(watcher);
}

/** Takes effect here at once. Resolves when saving it has been tried. @param {Change} it */
export function change(it) {
  headers.set(it.id, headerAfter(headers.get(it.id), it));
  if (header(it.id).deleted) bodies.delete(it.id);
  const held = bodies.get(it.id);
  if (held) changeBody(held, it);
  const saved = enqueue(it);
  if (it.deleted || messagesOf(it).length) watchers.forEach((watcher) => watcher(it.id));
  if (!it.isCheckpoint) redraw();
  return saved;
}

/** Begins a conversation that no database can have. @param {Change} first */
export function create(first) {
  // Otherwise a browser may evict the database when the disk is nearly full, as models make it.
  persisting ??= navigator.storage?.persist?.().catch(() => false);
  hold(first.id, blankBody());
  return change(first);
}

/**
 * @param {string} id
 * @param {Body} it
 */
function hold(id, it) {
  bodies.delete(id);
  bodies.set(id, it);
  if (bodies.size > MAX_OPEN_BODIES) bodies.delete([...bodies.keys()][0]);
  return it;
}

/** @param {string} id */
export function heldBody(id) {
  return bodies.get(id);
}

/** The body if it is in memory. Otherwise the page is drawn again once it is. @param {string} id */
export function body(id) {
  opened(id);
  return bodies.get(id);
}

/** If the database fails, this gives what is known without it. @param {string} id */
export async function opened(id) {
  const held = bodies.get(id);
  if (held) return hold(id, held);
  const promise = opening.get(id) ?? loadBody(id).finally(() => opening.delete(id));
  opening.set(id, promise);
  return promise;
}

/** For reading once, all or not at all. @param {string} id */
export async function wholeBody(id) {
  const held = bodies.get(id);
  if (held && !unread.has(held)) return held;
  try {
    return withUnsaved(id, await readBody(id));
  } catch (error) {
    // With no list from the database, every conversation that is known came from a change.
    if (!hasListed) return withUnsaved(id, held ?? blankBody());
    throw new Error(describe(error));
  }
}

/**
 * @param {string} id
 * @param {Body} stored
 */
function withUnsaved(id, stored) {
  for (const it of unsaved()) if (it.id === id) changeBody(stored, it);
  return stored;
}

/** @param {string} id */
async function loadBody(id) {
  const known = (await readBody(id).catch(failed)) ?? bodies.get(id);
  const it = withUnsaved(id, known ?? blankBody());
  if (!known) unread.add(it);
  redraw();
  return hold(id, it);
}

/** @param {Header[]} stored */
function takeHeaders(stored) {
  const changes = new Map(unsaved().map((it) => [it.id, it]));
  for (const it of stored) {
    const later = changes.get(it.id);
    headers.set(it.id, later ? headerAfter(it, later) : it);
  }
}

/** @param {unknown} error */
function failed(error) {
  readFault = describe(error);
  clearTimeout(retryTimer);
  retryTimer = setTimeout(refreshAll, RETRY_MS);
  return undefined;
}

/** @param {string} id */
async function refreshBody(id) {
  if (header(id).deleted) bodies.delete(id);
  else if (bodies.has(id) || opening.has(id)) await loadBody(id);
  watchers.forEach((watcher) => watcher(id));
}

/**
 * Reads again what another tab has changed.
 * @param {{ id: string, hasBody: boolean }} saved
 */
export async function refresh({ id, hasBody }) {
  const stored = await readHeader(id).catch(failed);
  if (stored) takeHeaders([stored]);
  if (hasBody || stored?.deleted) await refreshBody(id);
  redraw();
}

async function refreshAll() {
  const stored = await readHeaders().catch(failed);
  if (stored) {
    takeHeaders(stored);
    [hasListed, readFault] = [true, ""];
  }
  migrations(header).forEach(change);
  recover().forEach(change);
  hasTriedListing = true;
  redraw();
  if (stored) await Promise.all([...headers.keys()].map(refreshBody));
}

onTold("saved", refresh);
addEventListener("storage", ({ key, newValue }) => {
  if (!newValue || !hasTriedListing) return;
  if (key?.startsWith(RELEASED_PREFIX)) migrations(header).forEach(change);
  if (key?.startsWith(JOURNAL_PREFIX)) recover().forEach(change);
});
// A tab that was suspended has missed what the others said.
document.addEventListener("visibilitychange", () => document.hidden || refreshAll());
refreshAll();
