// Checks conversations that come from outside the database. An error names the faulty field.

import { blankHeader } from "./records.js";

/** @typedef {import("./records.js").Message} Message */
/** @typedef {Record<string, [test: (value: any) => boolean, expected: string]>} Shape */

const isText = (/** @type {unknown} */ it) => typeof it === "string";
const isObject = (/** @type {unknown} */ it) => it?.constructor === Object;
const isCandidate = (/** @type {any} */ it) =>
  Array.isArray(it) && isText(it[0]) && Number.isFinite(it[1]);
const listOf = (/** @type {(item: any) => boolean} */ test) => (/** @type {unknown} */ it) =>
  Array.isArray(it) && it.every(test);

/** @type {Shape[string]} */
const TEXT = [isText, "text"];
/** @type {Shape[string]} */
const ID = [(it) => isText(it) && /^[\w-]{1,200}$/.test(it), "letters and digits"];

/** @type {Shape} */
const MESSAGE = {
  id: ID,
  parent: TEXT,
  role: [(it) => it === "user" || it === "assistant", "“user” or “assistant”"],
  content: TEXT,
  reasoning: TEXT,
  model: TEXT,
  ending: TEXT,
  error: TEXT,
  // The node would fetch any other kind of address.
  attachments: [
    listOf((it) => isText(it?.name) && isText(it.data) && it.data.startsWith("data:")),
    "a list of names and data URLs",
  ],
  stats: [isObject, "an object"],
  tokens: [listOf((it) => isCandidate(it) && listOf(isCandidate)(it[2])), "a list of tokens"],
};
/** @type {Shape} */
const CONVERSATION = {
  id: ID,
  title: TEXT,
  model: TEXT,
  updated: [(it) => Number.isFinite(it) && it > 0, "a time in milliseconds"],
  shown: TEXT,
  system: TEXT,
  sampling: [(it) => isObject(it) && Object.values(it).every(isText), "an object of texts"],
  logprobs: [(it) => typeof it === "boolean", "true or false"],
  messages: [Array.isArray, "a list"],
};

/**
 * The fields of `given` that `shape` has.
 * @param {any} given
 * @param {Shape} shape
 * @param {string[]} required
 * @param {string} path
 * @returns {any}
 */
function fields(given, shape, required, path) {
  if (!isObject(given)) throw new Error(`${path} must be an object`);
  const names = Object.keys(shape).filter((name) => given[name] != null || required.includes(name));
  for (const name of names) {
    const [test, expected] = shape[name];
    if (!test(given[name])) throw new Error(`${path}.${name} must be ${expected}`);
  }
  return Object.fromEntries(names.map((name) => [name, given[name]]));
}

/**
 * @param {unknown} given
 * @param {number} order
 * @returns {Message}
 */
export function readMessage(given, order, path = "message") {
  const message = fields(given, MESSAGE, ["id", "parent", "role", "content"], path);
  if (message.stats) {
    // JSON writes an infinite speed as null.
    const names = ["tokens", "tokensPerSecond", "firstTokenMs"];
    message.stats = Object.fromEntries(names.map((it) => [it, Number(message.stats[it]) || 0]));
  }
  return { ...message, order };
}

/**
 * @param {unknown} given
 * @param {string} path
 * @returns {{ header: import("./records.js").Header, messages: Message[] }}
 */
export function readConversation(given, path) {
  const { messages, ...header } = fields(given, CONVERSATION, ["id", "updated", "messages"], path);
  const earlier = new Set([""]);
  const read = (/** @type {unknown} */ it, /** @type {number} */ index) => {
    const place = `${path}.messages[${index}]`;
    const message = readMessage(it, index, place);
    if (!earlier.has(message.parent)) throw new Error(`${place}.parent must be an earlier message`);
    if (earlier.has(message.id)) throw new Error(`${place}.id is that of an earlier message`);
    earlier.add(message.id);
    return message;
  };
  return { header: { ...blankHeader(header.id), ...header }, messages: messages.map(read) };
}
