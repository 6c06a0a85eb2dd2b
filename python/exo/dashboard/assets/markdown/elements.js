// The node's trees as views. No HTML is made or parsed, so a model's text cannot be markup.

import { h } from "../dom.js";
import { copyButton } from "../widgets.js";

/** @typedef {import("../dom.js").View} View */
/** @typedef {string | [tag: string, attributes: import("../dom.js").Props, children: any[]]} Tree */

/**
 * @param {Tree} tree
 * @returns {string}
 */
export function textOf(tree) {
  return typeof tree === "string" ? tree : tree[2].map(textOf).join("");
}

/**
 * @param {Tree} tree
 * @returns {View | string}
 */
export function element(tree) {
  if (typeof tree === "string") return tree;
  const [tag, attributes, children] = tree;
  if (tag !== "pre") return h(tag, attributes, children.map(element));
  const language = h("span.muted.small", {}, attributes.language);
  return h(
    "div.code",
    {},
    h("div.row.apart", {}, language, copyButton(textOf(tree))),
    h("pre", { tabindex: 0 }, h("code", {}, children.map(element))),
  );
}
