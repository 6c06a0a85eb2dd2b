// Has the node render Markdown. One request is in flight, and it takes all the texts that wait.

import { Refusal, call } from "../api.js";

/** @typedef {import("./elements.js").Tree} Tree */
/**
 * `settled` has the blocks that nothing can change, which take `lines` of the text. `seconds` is
 * the CPU time that it cost.
 * @typedef {{ settled: Tree[], lines: number, rest: Tree[], seconds: number }} Answer
 */
/**
 * @typedef {object} Job
 * @property {string} text
 * @property {boolean} streaming
 * @property {(answer: Answer | null) => void} resolve
 * @property {() => void} onFailure
 */

/** The limits of python/exo/api/markdown.py, for one request. */
const MAX_CHARACTERS = 600_000;
const MAX_TEXTS = 500;
const RETRY_MS = 1000;

/** @type {Job[]} */
const waiting = [];
let isSending = false;
/** Of one request. A proxy may take less than the node does. */
let maxCharacters = MAX_CHARACTERS;

/** @param {number} milliseconds */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

function batch() {
  let characters = 0;
  return waiting
    .slice(0, MAX_TEXTS)
    .filter(({ text }, at) => (characters += text.length) <= maxCharacters || at === 0)
    .map(({ text, streaming }) => ({ text: text.replace(/\p{Cs}/gu, "\ufffd"), streaming }));
}

async function send() {
  while (waiting.length > 0) {
    const texts = batch();
    try {
      // The node may answer only the first few.
      const answers = await call("POST", "dashboard/markdown", { texts });
      for (const answer of answers) waiting.shift()?.resolve(answer);
    } catch (error) {
      if (error instanceof Refusal && error.status === 413) {
        // The same request would be refused for ever, and hold up every text behind it.
        if (texts.length === 1) waiting.shift()?.resolve(null);
        else maxCharacters = texts.reduce((sum, { text }) => sum + text.length, 0) / 2 - 1;
        continue;
      }
      // The frame says so if the node has gone.
      waiting.forEach((job) => job.onFailure());
      await sleep(RETRY_MS);
    }
  }
  isSending = false;
}

/**
 * Tries until the node answers. Null is for a text that is past its limits.
 * @param {string} text
 * @param {boolean} streaming Whether more of it is to come.
 * @param {() => void} onFailure Called for each try that fails.
 * @returns {Promise<Answer | null>}
 */
export async function render(text, streaming, onFailure = () => {}) {
  if (text.length > MAX_CHARACTERS) return null;
  // The texts of one drawing go together.
  if (!isSending) queueMicrotask(send);
  isSending = true;
  return new Promise((resolve) => waiting.push({ text, streaming, resolve, onFailure }));
}
