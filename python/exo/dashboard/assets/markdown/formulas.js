// Finds TeX formulas, so that their backslashes, underscores and signs are not read as Markdown.

/** @typedef {import("../vendor/markdown-it.mjs").MarkdownIt} MarkdownIt */
/** @typedef {import("../vendor/markdown-it.mjs").StateBlock} StateBlock */
/** @typedef {import("../vendor/markdown-it.mjs").StateInline} StateInline */

// Each search ends at the next opening mark, so that no input takes quadratic time.
const INLINE = new RegExp(
  [
    /\$\$(?:[^$\\`]|\\[^]){1,2000}\$\$/,
    // In "$5 or $6" and "$5-$6", the second sign closes nothing.
    /\$(?! )(?:[^$\\`\n]|\\.){1,2000}(?<! )\$(?!\d)/,
    /\$ (?:[^$\\`\n]|\\.){1,2000} \$(?!\d)/,
    /\\\((?:[^\\`]|\\[^()]){1,2000}\\\)/,
    /\\\[(?:[^\\`]|\\[^[\]]){1,2000}\\\]/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "y",
);
const CLOSERS = new Map([
  ["$$", "$$"],
  ["\\[", "\\]"],
]);

/**
 * @param {StateInline} state
 * @param {boolean} silent
 */
function inlineFormula(state, silent) {
  INLINE.lastIndex = state.pos;
  const match = INLINE.exec(state.src);
  if (!match || INLINE.lastIndex > state.posMax) return false;
  if (!silent) state.push("math_inline", "", 0).content = match[0];
  state.pos += match[0].length;
  return true;
}

/**
 * A formula of several lines. One that is never closed ends at a blank line, which TeX forbids in it.
 * @param {StateBlock} state
 * @param {number} first
 * @param {number} limit
 * @param {boolean} silent
 */
function blockFormula(state, first, limit, silent) {
  const textOf = (/** @type {number} */ line) =>
    state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);
  const closer = CLOSERS.get(textOf(first).slice(0, 2));
  if (!closer || textOf(first).includes(closer, 2)) return false;
  if (silent) return true;
  let end = first + 1;
  let isClosed = false;
  while (!isClosed && end < limit && !state.isEmpty(end) && state.sCount[end] >= state.blkIndent) {
    isClosed = textOf(end).includes(closer);
    end++;
  }
  const token = state.push("math_block", "", 0);
  token.content = state.getLines(first, end, state.blkIndent, false);
  token.map = [first, end];
  state.line = end;
  return true;
}

/** @param {MarkdownIt} parser */
export function formulas(parser) {
  parser.inline.ruler.before("escape", "math_inline", inlineFormula);
  parser.block.ruler.after("fence", "math_block", blockFormula, { alt: ["paragraph"] });
}
