// Conversations in IndexedDB. A message is a record of its own, so that two tabs never write over
// each other's. Files are kept as text, since Safari cannot store a Blob in a private window.

import { headerAfter, messageAfter, messagesOf } from "./records.js";

/** @typedef {import("./records.js").Header} Header */
/** @typedef {import("./records.js").Message} Message */
/** @typedef {Record<"conversations" | "messages" | "unsent", IDBObjectStore>} Stores */

const NAME = "exo-chat";
const VERSION = 1;
const STORES = ["conversations", "messages", "unsent"];
/** Safari has been known to answer neither a request to open, nor one on a lost connection. */
const OPEN_MS = 10_000;
const TRANSACTION_MS = 30_000;

/** @type {Promise<IDBDatabase> | undefined} */
let connection;
/** @type {Promise<unknown>} */
let lastTransaction = Promise.resolve();

/**
 * @param {IDBRequest} request
 * @returns {Promise<any>}
 */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/**
 * @template T
 * @param {number} ms
 * @param {Promise<T>} promise
 * @returns {Promise<T>}
 */
function within(ms, promise) {
  return new Promise((resolve, reject) => {
    const timer = setTimeout(() => reject(new DOMException("", "TimeoutError")), ms);
    promise.then(resolve, reject).finally(() => clearTimeout(timer));
  });
}

/** @returns {Promise<IDBDatabase>} */
async function connect() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => STORES.forEach((name) => request.result.createObjectStore(name));
  const database = await result(request);
  // A later release, in another tab, cannot upgrade while this connection is open.
  database.onversionchange = disconnect;
  return database;
}

function disconnect() {
  connection?.then(
    (database) => database.close(),
    () => {},
  );
  connection = undefined;
}

/**
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(stores: Stores) => Promise<T>} work
 */
async function attempt(mode, work) {
  /** @type {IDBTransaction | undefined} */
  let transaction;
  try {
    const database = await within(OPEN_MS, (connection ??= connect()));
    const begun = (transaction = database.transaction(STORES, mode));
    // A full disk shows only here, after every request has succeeded.
    const committed = new Promise((resolve, reject) => {
      begun.oncomplete = resolve;
      begun.onabort = () => reject(begun.error ?? new DOMException("", "AbortError"));
    });
    const stores = Object.fromEntries(STORES.map((name) => [name, begun.objectStore(name)]));
    const done = Promise.all([work(/** @type {Stores} */ (stores)), committed]);
    return (await within(TRANSACTION_MS, done))[0];
  } catch (error) {
    const cause = transaction?.error ?? error;
    try {
      transaction?.abort();
    } catch {
      // It has ended already.
    }
    disconnect();
    throw cause;
  }
}

/**
 * Runs after this tab's earlier transactions. Safari drops the connection of a tab that has been
 * in the background, so a failure is tried once more on a new one.
 * @template T
 * @param {IDBTransactionMode} mode
 * @param {(stores: Stores) => Promise<T>} work It may wait for nothing but its own requests.
 */
function transact(mode, work) {
  const run = () => attempt(mode, work);
  const done = lastTransaction.then(run).catch(run);
  lastTransaction = done.catch(() => {});
  return done;
}

/** The keys of a conversation's messages. An array sorts after every string. @param {string} id */
function keysOf(id) {
  return IDBKeyRange.bound([id], [id, []]);
}

/** @returns {Promise<Header[]>} */
export function readHeaders() {
  return transact("readonly", ({ conversations }) => result(conversations.getAll()));
}

/**
 * @param {string} id
 * @returns {Promise<Header | undefined>}
 */
export function readHeader(id) {
  return transact("readonly", ({ conversations }) => result(conversations.get(id)));
}

/**
 * @param {string} id
 * @returns {Promise<import("./records.js").Body>}
 */
export function readBody(id) {
  return transact("readonly", async ({ messages, unsent }) => {
    const [all, files] = await Promise.all(
      [messages.getAll(keysOf(id)), unsent.get(id)].map(result),
    );
    const byId = all.map((/** @type {Message} */ it) => [it.id, it]);
    return { messages: new Map(byId), unsent: files ?? [] };
  });
}

/** @param {import("./records.js").Change} change */
export async function write(change) {
  const { id } = change;
  const clear = async (/** @type {Stores} */ { messages, unsent }) => {
    messages.delete(keysOf(id));
    unsent.delete(id);
  };
  // Storage that is full may refuse any transaction that also writes.
  if (change.deleted) await transact("readwrite", clear);
  await transact("readwrite", async (stores) => {
    const header = headerAfter(await result(stores.conversations.get(id)), change);
    stores.conversations.put(header, id);
    if (header.deleted) return clear(stores);
    if (change.unsent) stores.unsent.put(change.unsent, id);
    for (const message of messagesOf(change)) {
      const key = [id, message.id];
      stores.messages.put(messageAfter(await result(stores.messages.get(key)), message), key);
    }
  });
}

/** Why the database failed, as a sentence. @param {any} error */
export function describe(error) {
  switch (error?.name) {
    case "QuotaExceededError":
      return "The browser's storage is full. Deleting older conversations makes room.";
    case "VersionError":
      return "A later version of exo has changed the browser's storage. Reload the page, or upgrade this node.";
    case "TimeoutError":
      return "The browser's storage does not answer.";
    default:
      return `The browser's storage is forbidden or broken (${error?.message || error?.name}).`;
  }
}
