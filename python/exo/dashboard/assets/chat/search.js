// Finds words in every conversation, in any version of any message.

import { notify, redraw } from "../store.js";
import { conversations, watch, wholeBody } from "./history.js";
import { Tree } from "./tree.js";

/** @typedef {{ id: string, text: string, folded: string }} Passage */
/** @typedef {{ message?: string, excerpt?: [before: string, found: string, after: string] }} Match */

const CHARACTERS_BEFORE = 24;
const CHARACTERS_AFTER = 100;

/** The texts of each conversation, held only during a search. @type {Map<string, Passage[]>} */
const passages = new Map();
/** @type {Set<string>} */
const stale = new Set();
/** @type {Map<string, Match | undefined>} */
const matches = new Map();
let query = "";
let isReading = false;

watch((id) => passages.has(id) && stale.add(id));

/** Without case or accents. Nearly every character keeps its place. @param {string} text */
function fold(text) {
  const bare = text.normalize("NFD").replace(/[\u0300-\u036f]/g, "");
  return bare.normalize().toLowerCase().replaceAll("ς", "σ").replaceAll("’", "'");
}

export function searchQuery() {
  return query;
}

/** @param {string} text */
export function setSearchQuery(text) {
  query = text;
  matches.clear();
  if (!query.trim()) passages.clear();
  redraw();
}

/** @param {string} id */
async function passagesOf(id) {
  return new Tree(await wholeBody(id)).messages.map(({ id, content, reasoning, attachments }) => {
    const parts = [content, reasoning, ...(attachments ?? []).map(({ name }) => name)];
    const text = parts.filter(Boolean).join(" ").normalize().replace(/\s+/g, " ");
    return { id, text, folded: fold(text) };
  });
}

/** One at a time, since a conversation comes with all its files. @param {string[]} ids */
async function read(ids) {
  isReading = true;
  for (const id of ids) {
    stale.delete(id);
    const found = await passagesOf(id).catch(notify);
    if (!query.trim()) break;
    passages.set(id, found ?? []);
    matches.delete(id);
    redraw();
  }
  isReading = false;
  redraw();
}

/**
 * The newest message that has all the words.
 * @param {Passage[]} all
 * @param {string[]} words
 * @returns {Match | undefined}
 */
function firstMatch(all, words) {
  const passage = all.findLast(({ folded }) => words.every((word) => folded.includes(word)));
  if (!passage) return undefined;
  const { id, text, folded } = passage;
  const start = folded.indexOf(words[0]);
  const end = start + words[0].length;
  const before = text.slice(Math.max(start - CHARACTERS_BEFORE, 0), start);
  const lead = start > CHARACTERS_BEFORE ? `…${before.replace(/^\S* /, "")}` : before;
  const after = text.slice(end, end + CHARACTERS_AFTER);
  return { message: id, excerpt: [lead, text.slice(start, end), after] };
}

/** The conversations that match so far. The page is drawn again as more are read. */
export function searchResults() {
  const words = fold(query).trim().split(/\s+/);
  const all = conversations();
  const unread = all.map(({ id }) => id).filter((id) => !passages.has(id) || stale.has(id));
  if (unread.length && !isReading) read(unread);
  const found = all.flatMap((header) => {
    const { id, title } = header;
    if (!matches.has(id)) matches.set(id, firstMatch(passages.get(id) ?? [], words));
    const match = matches.get(id);
    return match || words.every((word) => fold(title).includes(word)) ? [{ header, ...match }] : [];
  });
  return { found, isComplete: all.every(({ id }) => passages.has(id)) };
}
