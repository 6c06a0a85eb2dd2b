// markdown-it, set up for what models write.

import MarkdownIt from "../vendor/markdown-it.mjs";
import { formulas } from "./formulas.js";
import { literals } from "./literals.js";
import { unfinished } from "./unfinished.js";

/** @typedef {import("../vendor/markdown-it.mjs").StateBlock} StateBlock */

/** Elements within each other. Deeper markup is shown as text. Below markdown-it's `maxNesting`. */
export const MAX_DEPTH = 32;

/** Only the web and mail are linked to. @param {string} address */
export function isLinkable(address) {
  return /^(https?:\/\/|mailto:)/i.test(address);
}

/**
 * Keeps a line that is nested too deeply. At its own limit, markdown-it drops the text.
 * @param {StateBlock} state
 * @param {number} line
 */
function tooDeep(state, line) {
  if (state.level < MAX_DEPTH) return false;
  state.push("text", "", 0).content = state.getLines(line, line + 1, state.blkIndent, true);
  state.line = line + 1;
  return true;
}

/**
 * Models indent bullets by two under "1. ", where CommonMark wants three. This lowers the item's
 * indent to theirs, and leaves the parsing to the other rules.
 * @param {StateBlock} state
 * @param {number} line
 */
function shallowSublist(state, line) {
  if (state.tokens.at(-1)?.type !== "list_item_open") return false;
  const next = state.skipEmptyLines(line + 1);
  const start = state.bMarks[next] + state.tShift[next];
  const isBullet = /^[-*+] /.test(state.src.slice(start, start + 2));
  const indent = state.sCount[next];
  if (isBullet && indent === state.blkIndent - 1 && indent >= state.listIndent + 2) {
    state.blkIndent = indent;
  }
  return false;
}

const parser = new MarkdownIt({ html: false, linkify: true });
parser.use(formulas).use(literals).use(unfinished);
parser.block.ruler.before("table", "too_deep", tooDeep);
parser.block.ruler.before("table", "shallow_sublist", shallowSublist);
// A definition would hide a line such as "[1]: source", and could change any block before it.
parser.disable("reference");
// Otherwise main.py and git@example.com would be links.
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false });
parser.validateLink = isLinkable;
// An address is shown as written. Decoded, it could pass for another.
parser.normalizeLinkText = (/** @type {string} */ address) => address;

/**
 * @param {string} text
 * @param {boolean} isStreaming Whether more of it is to come.
 */
export function parse(text, isStreaming) {
  // Short rows are filled out with cells, which could otherwise number the square of the length.
  return parser.parse(text, { isStreaming, tableCellBudget: text.length });
}
