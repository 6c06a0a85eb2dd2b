// A Markdown text that grows. Only its last blocks are parsed again, and the others keep their
// views, which `patch` then skips.

import { elements } from "./elements.js";
import { parse } from "./parser.js";

/** @typedef {import("../dom.js").View} View */

/** Where a block starts is certain once this many of its lines are whole. A table needs two. */
const DECIDING_LINES = 2;

export class MarkdownDocument {
  /** The start of the text, whose blocks nothing that follows can change. */
  #settledText = "";
  /** @type {(View | string)[]} */
  #settledViews = [];

  /**
   * @param {string} text
   * @param {boolean} isStreaming Whether more of it is to come.
   */
  views(text, isStreaming) {
    if (!text.startsWith(this.#settledText)) {
      this.#settledText = "";
      this.#settledViews = [];
    }
    const rest = text.slice(this.#settledText.length);
    const tokens = parse(rest, isStreaming);
    const lineEnds = Array.from(rest.matchAll(/\r\n?|\n/g), (it) => it.index + it[0].length);
    const firstOpen = tokens.findLastIndex(
      ({ level, map }) => level === 0 && map && map[0] + DECIDING_LINES <= lineEnds.length,
    );
    if (firstOpen > 0) {
      const [line] = /** @type {number[]} */ (tokens[firstOpen].map);
      this.#settledText = text.slice(0, this.#settledText.length + lineEnds[line - 1]);
      this.#settledViews = this.#settledViews.concat(elements(tokens.splice(0, firstOpen)));
    }
    return this.#settledViews.concat(elements(tokens));
  }
}
