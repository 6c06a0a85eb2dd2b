// The Markdown that models write, as views. HTML in it stays text. Any prefix of a reply is valid
// input, so an open code fence is already a code block.

import { h } from "../dom.js";
import { codeBlock } from "./code.js";
import { inline } from "./inline.js";

/** @typedef {import("../dom.js").View} View */
/** @typedef {{ view: View, end: number } | null} Found */
/** @typedef {(lines: string[], at: number, depth: number) => Found} Rule */

/** Quotes and lists within each other. Deeper ones are shown as text. */
const MAX_DEPTH = 12;
/** A wider table is shown as text, since every short row would be filled out to its width. */
const MAX_COLUMNS = 64;

const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})\s*(\S*)/;
const HEADING = /^ {0,3}(#{1,6})(?: +(.*))?$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])( +|$)/;

/** @param {string} text */
export function markdown(text) {
  return blocks(text.split(/\r\n?|\n/), 0);
}

/**
 * @param {string[]} lines
 * @param {number} depth
 * @returns {View[]}
 */
function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [h("p", {}, lines.join("\n"))];
  const views = [];
  for (let at = 0; at < lines.length; ) {
    let found = null;
    for (const rule of lines[at].trim() ? RULES : []) found ??= rule(lines, at, depth);
    if (found) views.push(found.view);
    at = found?.end ?? at + 1;
  }
  return views;
}

/**
 * The first line from `at` on that is not wanted.
 * @param {string[]} lines
 * @param {number} at
 * @param {(line: string, index: number) => unknown} isWanted
 */
function endOf(lines, at, isWanted) {
  while (at < lines.length && isWanted(lines[at], at)) at++;
  return at;
}

/** @param {string} line */
function indentOf(line) {
  return line.search(/[^ ]|$/);
}

/**
 * @param {string} line
 * @param {number} width
 */
function dedent(line, width) {
  return line.slice(Math.min(width, indentOf(line)));
}

/** @param {string} line */
function startsBlock(line) {
  return [FENCE, HEADING, RULE, QUOTE, ITEM].some((pattern) => pattern.test(line));
}

/** @type {Rule} */
function fence(lines, at) {
  const [, indent, mark, language] = FENCE.exec(lines[at]) ?? [];
  if (!mark) return null;
  const closes = (/** @type {string} */ text) =>
    text.startsWith(mark) && !text.replaceAll(mark[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line.trim()));
  const code = lines.slice(at + 1, end).map((line) => dedent(line, indent.length));
  return { view: codeBlock(code.join("\n"), language), end: end + 1 };
}

/** @type {Rule} */
function heading(lines, at) {
  const [, marks, text = ""] = HEADING.exec(lines[at]) ?? [];
  return marks ? { view: h(`h${marks.length}`, {}, inline(text.trim())), end: at + 1 } : null;
}

/** @type {Rule} */
function rule(lines, at) {
  return RULE.test(lines[at]) ? { view: h("hr"), end: at + 1 } : null;
}

/** @type {Rule} */
function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  if (end === at) return null;
  const inner = lines.slice(at, end).map((line) => line.replace(QUOTE, ""));
  return { view: h("blockquote", {}, blocks(inner, depth + 1)), end };
}

/** @type {Rule} */
function list(lines, at, depth) {
  const first = ITEM.exec(lines[at])?.[2];
  if (!first) return null;
  const items = [];
  for (
    let item;
    (item = ITEM.exec(lines[at] ?? "")) && item[2].at(-1) === first.at(-1) && !RULE.test(lines[at]);

  ) {
    // Models indent by two under a number, where CommonMark would want three.
    const least = item[1].length + 2;
    const continues = (/** @type {string} */ line, /** @type {number} */ index) =>
      !line.trim() || indentOf(line) >= least || (lines[index - 1].trim() && !startsBlock(line));
    const [width, end] = [item[0].length, endOf(lines, at + 1, continues)];
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, width));
    items.push(h("li", {}, blocks([lines[at].slice(width), ...rest], depth + 1)));
    at = end;
  }
  const start = parseInt(first);
  return { view: isNaN(start) ? h("ul", {}, items) : h("ol", { start }, items), end: at };
}

/** @param {string} line */
function cells(line) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/**
 * The line under a table's headings, if one starts here.
 * @param {string[]} lines
 * @param {number} at
 */
function columnsAt(lines, at) {
  const columns = lines[at].includes("|") ? cells(lines[at + 1] ?? "") : [""];
  const isTable = columns.length <= MAX_COLUMNS && columns.every((it) => /^:?-+:?$/.test(it));
  return isTable && columns.length === cells(lines[at]).length ? columns : null;
}

/** @type {Rule} */
function table(lines, at) {
  const columns = columnsAt(lines, at);
  if (!columns) return null;
  const row = (/** @type {string} */ tag, /** @type {string} */ line) => {
    const texts = cells(line);
    const cell = (/** @type {string} */ column, /** @type {number} */ index) => {
      const alignment = column.endsWith(":") && (column.startsWith(":") ? "centre" : "right");
      return h(tag, { class: alignment }, inline(texts[index] ?? ""));
    };
    return h("tr", {}, columns.map(cell));
  };
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const body = h(
    "tbody",
    {},
    lines.slice(at + 2, end).map((line) => row("td", line)),
  );
  return { view: h("table", {}, h("thead", {}, row("th", lines[at])), body), end };
}

/** @type {Rule} */
function paragraph(lines, at) {
  const continues = (/** @type {string} */ line, /** @type {number} */ index) =>
    line.trim() && !startsBlock(line) && !columnsAt(lines, index);
  const end = endOf(lines, at + 1, continues);
  const text = lines.slice(at, end).map((line) => line.trim());
  return { view: h("p", {}, inline(text.join("\n"))), end };
}

const RULES = [fence, heading, rule, quote, list, table, paragraph];
