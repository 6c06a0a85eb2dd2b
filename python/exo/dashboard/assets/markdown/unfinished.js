// While a reply streams, shows its half-written end as it is likely to turn out.

/** @typedef {import("../vendor/markdown-it.mjs").MarkdownIt} MarkdownIt */
/** @typedef {import("../vendor/markdown-it.mjs").StateCore} StateCore */

const ONLY_MARKS = /^[-=+*_#>|:`~ \t]{1,200}$/;
const OPENING_MARKS = /(?<= )[*`]{1,3}$/;
const HALF_LINK = /!?\[([^[\]]*)\]\((?:h[^\s)]{0,500})?$/;

/**
 * A last line of marks alone could become anything. The "-" that starts a list would first make a
 * heading of the line above.
 * @param {StateCore} state
 */
function holdBackMarks(state) {
  if (!state.env.isStreaming) return;
  const start = state.src.lastIndexOf("\n") + 1;
  if (ONLY_MARKS.test(state.src.slice(start))) state.src = state.src.slice(0, start);
}

/**
 * Closes open code or bold text, and shows only the label of a link whose address is still coming.
 * @param {StateCore} state
 */
function closeSpans({ env, md, tokens }) {
  const last = tokens.findLast((token) => token.nesting === 0);
  if (!env.isStreaming || last?.type !== "inline") return;
  const text = last.content.replace(OPENING_MARKS, "").replace(HALF_LINK, "$1").trimEnd();
  const closes = (/** @type {string} */ marks) => {
    if (!text.includes(marks[0]) || text.endsWith(marks[0])) return false;
    const [{ children }] = md.parseInline(text + marks, {});
    return children?.findLast((token) => token.content || token.nesting)?.type !== "text";
  };
  last.content = text + (["`**", "`", "**"].find(closes) ?? "");
}

/** @param {MarkdownIt} parser */
export function unfinished(parser) {
  parser.core.ruler.before("block", "hold_back_marks", holdBackMarks);
  parser.core.ruler.before("inline", "close_spans", closeSpans);
}
