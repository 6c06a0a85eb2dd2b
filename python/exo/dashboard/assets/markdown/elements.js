// markdown-it's tokens as views. No HTML is made or parsed, so a model's text cannot be markup.

import { h } from "../dom.js";
import { codeBlock } from "./code.js";
import { isLinkable, MAX_DEPTH } from "./parser.js";

/** @typedef {import("../dom.js").View} View */
/** @typedef {import("../vendor/markdown-it.mjs").Token} Token */

/** These take their side from their first letter. Lines of text do so through the stylesheet. */
const DIRECTED = ["ul", "ol", "blockquote", "table"];
/** @type {Record<string, string>} */
const ALIGNMENTS = { "text-align:center": "centre", "text-align:right": "right" };

/**
 * @param {Token[]} tokens
 * @returns {(View | string)[]}
 */
export function elements(tokens) {
  const root = h("div");
  const open = [root];
  let links = 0;
  let tooDeep = 0;
  const add = (/** @type {View | string} */ child) => {
    const { children } = open[open.length - 1];
    if (typeof child === "string" && typeof children.at(-1) === "string") {
      children[children.length - 1] += child;
    } else if (child) {
      children.push(child);
    }
  };
  for (const token of tokens.flatMap((it) => (it.type === "inline" ? (it.children ?? []) : it))) {
    if (token.nesting === 0) {
      add(leaf(token, links > 0));
    } else if (tooDeep > 0 || (token.nesting > 0 && !token.block && open.length > 2 * MAX_DEPTH)) {
      // markdown-it puts no limit on emphasis within emphasis.
      tooDeep += token.nesting;
      if (token.tag !== "a") add(token.markup);
    } else if (token.nesting > 0) {
      const view = container(token, links > 0);
      add(view);
      open.push(view);
    } else {
      open.pop();
    }
    if (token.tag === "a") links += token.nesting;
  }
  return root.children;
}

/**
 * @param {Token} token
 * @param {boolean} isInLink
 */
function container(token, isInLink) {
  if (token.tag === "a") return link(String(token.attrGet("href")), isInLink);
  return h(token.tag, {
    dir: DIRECTED.includes(token.tag) && "auto",
    start: token.attrGet("start"),
    class: ALIGNMENTS[token.attrGet("style") ?? ""],
  });
}

/**
 * @param {Token} token
 * @param {boolean} isInLink
 * @returns {View | string}
 */
function leaf(token, isInLink) {
  switch (token.type) {
    case "softbreak":
    case "hardbreak":
      return "\n";
    case "hr":
      return h("hr");
    case "code_inline":
      return h("code", { dir: "ltr" }, token.content);
    case "code_block":
    case "fence":
      return codeBlock(token.content.replace(/\n$/, ""), token.info.trim().split(/\s/, 1)[0]);
    case "math_inline":
      return h("span.math", { dir: "ltr" }, token.content);
    case "math_block":
      return h("div.math", { dir: "ltr" }, token.content);
    case "image": {
      // Loading a picture would let a reply send what it has read to any server.
      const address = String(token.attrGet("src"));
      return link(address, isInLink, token.content || address);
    }
    default:
      return token.content;
  }
}

/**
 * @param {string} address
 * @param {boolean} isInLink
 * @param {string[]} label
 */
function link(address, isInLink, ...label) {
  if (isInLink || !isLinkable(address)) return h("span", {}, label);
  const props = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return h("a", props, label);
}
