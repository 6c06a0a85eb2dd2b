// Code spans, links and emphasis within a paragraph.

import { h } from "../dom.js";

/** @typedef {(import("../dom.js").View | string)[]} Pieces */
/** @typedef {{ mark: string, left: number, size: number, at: number, canClose: boolean }} Opener */

/** Emphasis that is open at once. Further marks are text. */
const MAX_OPEN = 16;

// Every repetition is bounded or ends at the next start, so that no input takes quadratic time.
const TOKEN = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>[^]*?[^`])\k<ticks>(?!`)/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\)){1,2000})(?: "[^"]{0,200}")?\)/,
    /<(?<angled>https?:\/\/[^\s<>]+)>/,
    /\b(?<bare>https?:\/\/[^\s<>()[\]]{0,2000}[^\s<>()[\].,;:!?'"*_~`])/,
    /(?<run>\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

/**
 * Only the web and mail are linked to. A picture is a link too: loading it would let a reply
 * send what it has read to any server.
 * @param {string} target
 * @param {Pieces} label
 */
function link(target, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return h("span", {}, label);
  return h(
    "a",
    { href: target, title: target, target: "_blank", rel: "noopener noreferrer" },
    label,
  );
}

/**
 * @param {string} text
 * @returns {Pieces}
 */
export function inline(text, isLabel = false) {
  /** @type {Pieces} */
  const pieces = [];
  /** @type {Opener[]} */
  const open = [];
  let done = 0;
  for (const match of text.matchAll(TOKEN)) {
    const { escaped, code, label, target, angled, bare, run } = match.groups ?? {};
    const address = angled ?? bare;
    pieces.push(text.slice(done, match.index));
    done = match.index + match[0].length;
    if (run) emphasise(run, text[match.index - 1] ?? " ", text[done] ?? " ", pieces, open);
    else if (code) pieces.push(h("code", {}, code.replaceAll("\n", " ").replace(/^ (.+) $/, "$1")));
    else if (target) pieces.push(link(target, label ? inline(label, true) : [target]));
    else if (address) pieces.push(isLabel ? address : link(address, [address]));
    else pieces.push(escaped);
  }
  pieces.push(text.slice(done));
  return pieces;
}

/**
 * Whether a run of marks leans on the character `inner`, by CommonMark's rule.
 * @param {string} inner
 * @param {string} outer
 */
function flanks(inner, outer) {
  return !/\s/.test(inner) && (!/[\p{P}\p{S}]/u.test(inner) || /[\s\p{P}\p{S}]/u.test(outer));
}

/**
 * Closes what the run can close, and opens with the rest of it.
 * @param {string} run
 * @param {string} before
 * @param {string} after
 * @param {Pieces} pieces
 * @param {Opener[]} open
 */
function emphasise(run, before, after, pieces, open) {
  const [mark, size] = [run[0], run.length];
  const isMark = mark === "~" ? size === 2 : size <= 3;
  // An underscore within a word is part of a name.
  const isFree = (/** @type {string} */ side) => mark !== "_" || !/[\p{L}\p{N}]/u.test(side);
  const canOpen = isMark && flanks(after, before) && isFree(before);
  const canClose = isMark && flanks(before, after) && isFree(after);
  // In *a**b**c*, the first pair of stars opens rather than closes.
  const matches = (/** @type {Opener} */ it) =>
    it.mark === mark && !((canOpen || it.canClose) && it.size + size === 3);
  let left = size;
  for (let index; canClose && left && (index = open.findLastIndex(matches)) >= 0; ) {
    const opener = open[index];
    const used = Math.min(2, left, opener.left);
    const tag = mark === "~" ? "s" : used === 2 ? "strong" : "em";
    pieces.push(h(tag, {}, pieces.splice(opener.at + 1)));
    left -= used;
    opener.left -= used;
    pieces[opener.at] = mark.repeat(opener.left);
    open.length = opener.left ? index + 1 : index;
  }
  if (left && canOpen && open.length < MAX_OPEN)
    open.push({ mark, left, size, canClose, at: pieces.length });
  pieces.push(mark.repeat(left));
}
