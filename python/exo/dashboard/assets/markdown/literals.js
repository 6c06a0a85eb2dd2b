// Text that CommonMark reads as markup, but that a model means as written.

/** @typedef {import("../vendor/markdown-it.mjs").MarkdownIt} MarkdownIt */
/** @typedef {import("../vendor/markdown-it.mjs").StateInline} StateInline */

// markdown-it tries a rule only at punctuation, so each pattern starts there.
const LITERAL = new RegExp(
  [
    /(?<=\b[A-Za-z]):\\[^\s*`[\]]*/, // C:\_build
    /(?<!\S)\\\\(?=\w)/, // \\server
    /\\\.(?=\S)|(?<!\d)\\\./, // me\.config, but "1\. " escapes a list's number
    /__[a-z][a-z\d_]{0,60}__/, // __init__
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "y",
);

/** Chinese and Japanese have no spaces, so their letters do not count: emphasis starts among them. */
const OPERAND = String.raw`\p{Script=Latin}\p{Script=Greek}\p{N}`;
/** The stars of 2*3, x**2 and (a+b)*(c+d). */
const OPERATOR = new RegExp(String.raw`(?<=[${OPERAND})\]])\*{1,2}(?=[${OPERAND}(])`, "uy");

/**
 * @param {RegExp} pattern
 * @param {StateInline} state
 */
function matchHere(pattern, state) {
  pattern.lastIndex = state.pos;
  const match = pattern.exec(state.src);
  return match && pattern.lastIndex <= state.posMax ? match[0] : "";
}

/**
 * Stars between operands never open emphasis. They may close it, as in **L**ight and *n*th.
 * @param {StateInline} state
 */
function operator(state) {
  const stars = matchHere(OPERATOR, state);
  const last = state.delimiters.at(-1);
  const isAwaited = last?.open && !last.close && last.length === stars.length;
  return isAwaited && !/\d/.test(state.src[state.pos + stars.length]) ? "" : stars;
}

/**
 * @param {StateInline} state
 * @param {boolean} silent
 */
function literal(state, silent) {
  const text = matchHere(LITERAL, state) || operator(state);
  if (!silent) state.pending += text;
  state.pos += text.length;
  return text !== "";
}

/** @param {MarkdownIt} parser */
export function literals(parser) {
  parser.inline.ruler.before("escape", "literal", literal);
}
