// A block of code, with a button to copy it. Colours come from what most languages share.

import { h } from "../dom.js";
import { copyButton } from "../widgets.js";

const HASH_COMMENTS = /^(py|python|sh|bash|zsh|shell|ruby|rb|toml|ya?ml|r|perl|dockerfile)$/;
const SLASH_COMMENTS =
  /^(c|cpp|c\+\+|cs|csharp|go|java|javascript|jsx?|json|kotlin|php|rs|rust|swift|tsx?|typescript)$/;
const KEYWORDS =
  `as async await break case catch class const continue def do done elif else enum except export
  false False fi finally fn for from func function if impl import in interface let match mut new
  None null package pub public raise return self static struct switch then this throw true True
  try type use var void while with yield`.split(/\s+/);

/** @param {RegExp} comment */
function tokens(comment) {
  // A double quote that is never closed colours the rest of its line, and is not searched twice.
  const string = /"""[^]*?(?:"""|$)|"(?:[^"\\\n]|\\.)*"?|(?<![\w&<])'(?:[^'\\\n]|\\.){0,400}'/;
  const number = /(?<![\w.:/-])\d[\d_.]*\b/;
  const keyword = `(?<![\\w.-])(?:${KEYWORDS.join("|")})\\b`;
  return new RegExp(`(${comment.source})|(${string.source})|(${number.source})|(${keyword})`, "g");
}

const KINDS = ["comment", "string", "number", "keyword"];
const WITH_HASHES = tokens(/(?<!\S)#.*/);
const WITH_SLASHES = tokens(/\/\/.*|\/\*[^]*?(?:\*\/|$)/);

/**
 * @param {string} text
 * @param {string} language
 */
function coloured(text, language) {
  const pattern = HASH_COMMENTS.test(language)
    ? WITH_HASHES
    : SLASH_COMMENTS.test(language) && WITH_SLASHES;
  if (!pattern) return text;
  // Splitting gives plain text, then each group, and so on in turn.
  return text.split(pattern).flatMap((part, index) => {
    const kind = KINDS[(index % (KINDS.length + 1)) - 1];
    return !part ? [] : [kind ? h("span", { class: kind }, part) : part];
  });
}

/**
 * @param {string} text
 * @param {string} language
 */
export function codeBlock(text, language) {
  return h(
    "div.code",
    {},
    h("div.row.apart", {}, h("span.muted.small", {}, language), copyButton(text)),
    h("pre", { tabindex: 0 }, h("code", {}, coloured(text, language.toLowerCase()))),
  );
}
