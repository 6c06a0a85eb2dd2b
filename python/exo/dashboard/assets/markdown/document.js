// A Markdown text that grows. Only its last blocks go to the node again, and the others keep their
// views, which `patch` then skips. What the node has not rendered is shown as written.

import { h, patch } from "../dom.js";
import { redraw } from "../store.js";
import { copyFormulasAsSource } from "./copying.js";
import { element, textOf } from "./elements.js";
import { render, sleep } from "./renderer.js";

/** @typedef {import("../dom.js").View} View */
/** @typedef {import("./elements.js").Tree} Tree */
/**
 * @typedef {object} Rendering
 * @property {string} text
 * @property {boolean} isStreaming
 * @property {number} settledLength Of the start of the text, whose blocks nothing can change.
 * @property {(View | string)[]} settled
 * @property {{ trees: Tree[], views: (View | string)[] } | null} rest Null if the node refused it.
 */

/** A stream rests this many times as long as the node worked on it, and so takes a tenth of a core. */
const REST_FACTOR = 9;
const MIN_REST_MS = 50;
const MAX_REST_MS = 5000;
/** After this long without an answer, new text is shown as written. */
const PATIENCE_MS = 1000;
const MAX_REMEMBERED = 256;

/** @type {Rendering} */
const BLANK = {
  text: "",
  isStreaming: false,
  settledLength: 0,
  settled: [],
  rest: { trees: [], views: [] },
};

/** Oldest first. A message that is read from storage again starts from these. @type {Set<Rendering>} */
const remembered = new Set();
let documents = 0;

document.addEventListener("copy", copyFormulasAsSource);

/** @param {string} text */
function recall(text) {
  let best = BLANK;
  for (const it of remembered) {
    const fits = it.isStreaming ? text.startsWith(it.text) : text === it.text;
    if (fits && it.text.length >= best.text.length) best = it;
  }
  return best;
}

/**
 * @param {Rendering} before
 * @param {string} text
 * @param {boolean} isStreaming
 * @param {import("./renderer.js").Answer | null} answer For what `before` had not settled.
 * @returns {Rendering}
 */
function extended(before, text, isStreaming, answer) {
  if (!answer) return { ...before, text, isStreaming, rest: null };
  const lineEnd = /\r\n?|\n/g;
  lineEnd.lastIndex = before.settledLength;
  for (let line = 0; line < answer.lines; line++) lineEnd.exec(text);
  return {
    text,
    isStreaming,
    settledLength: lineEnd.lastIndex,
    settled: before.settled.concat(answer.settled.map(element)),
    rest: { trees: answer.rest, views: answer.rest.map(element) },
  };
}

/**
 * A long block of code is coloured less often, so its newest text is added here, without colours.
 * @param {Tree[]} trees
 * @param {string} source
 */
function grownCode([tree, ...others], source) {
  const fence = /^\n*(?:```|~~~).*\n/.exec(source);
  if (!fence || !Array.isArray(tree) || tree[0] !== "pre" || others.length > 0) return null;
  const [code, shown] = [source.slice(fence[0].length), textOf(tree)];
  if (!code.startsWith(shown)) return null;
  // It stops before what may be the closing fence.
  const [added] = code.slice(shown.length).split(shown ? /\n *(?:[`~]|$)/ : /(?:^|\n) *(?:[`~]|$)/);
  if (!added) return null;
  const children = [...tree[2]];
  children.push(typeof children.at(-1) === "string" ? children.pop() + added : added);
  return [element(["pre", tree[1], children])];
}

/** @param {string} text */
function plain(text, props = {}) {
  return text ? [h("p.plain", props, text)] : [];
}

export class MarkdownDocument {
  /** Always the same object, since answers come between drawings: `#show` changes it in place. */
  #view = h("div.markdown", { "data-document": ++documents });
  #text = "";
  #isStreaming = false;
  #rendering = BLANK;
  /** @type {"prompt" | "late" | "failed"} */
  #answers = "prompt";
  #isAsking = false;
  /** Resolves once the last text is rendered, or refused. */
  rendered = Promise.resolve();

  /**
   * @param {string} text
   * @param {boolean} isStreaming Whether more of it is to come.
   */
  views(text, isStreaming) {
    if (text !== this.#text || isStreaming !== this.#isStreaming) {
      this.#text = text;
      this.#isStreaming = isStreaming;
      const known = this.#rendering.text;
      if (!known || !text.startsWith(known)) this.#rendering = recall(text);
      this.#show();
      if (!this.#isAsking) this.rendered = this.#catchUp();
    }
    return text ? [this.#view] : [];
  }

  get #isCurrent() {
    const { text, isStreaming } = this.#rendering;
    return text === this.#text && isStreaming === this.#isStreaming;
  }

  async #catchUp() {
    this.#isAsking = true;
    let lastCost = 0;
    // An empty reply is sent too, so that the node's helper starts before the first token comes.
    while (!this.#isCurrent && this.#rendering.rest) {
      const cost = await this.#ask();
      // One dear answer, such as the first in a language, is no reason to slow down.
      const rest = Math.max(REST_FACTOR * Math.min(cost, lastCost), MIN_REST_MS);
      lastCost = cost;
      if (this.#isStreaming) await sleep(Math.min(rest, MAX_REST_MS));
    }
    this.#isAsking = false;
  }

  /** Gives the milliseconds that the node spent. */
  async #ask() {
    const [before, text, isStreaming] = [this.#rendering, this.#text, this.#isStreaming];
    let answers = /** @type {"prompt" | "late"} */ ("prompt");
    const timer = setTimeout(() => {
      answers = "late";
      if (this.#answers === "prompt") this.#report(answers);
    }, PATIENCE_MS);
    const source = text.slice(before.settledLength);
    const answer = await render(source, isStreaming, () => this.#report("failed"));
    clearTimeout(timer);
    if (this.#text.startsWith(text)) {
      this.#rendering = extended(before, text, isStreaming, answer);
      remembered.delete(before);
      remembered.add(this.#rendering);
      if (remembered.size > MAX_REMEMBERED) remembered.delete([...remembered][0]);
    }
    this.#report(answers);
    return 1000 * (answer?.seconds ?? 0);
  }

  /** @param {"prompt" | "late" | "failed"} answers */
  #report(answers) {
    this.#answers = answers;
    this.#show();
    // The page may have to follow the reply's new end.
    redraw();
  }

  #show() {
    const { props } = this.#view;
    this.#view.children = this.#rendering.settled.concat(this.#unsettled());
    const shown = document.querySelectorAll(`[data-document="${props["data-document"]}"]`);
    shown.forEach((it) => patch(it, this.#view.children));
  }

  #unsettled() {
    const { text, settledLength, rest } = this.#rendering;
    const source = this.#text.slice(settledLength);
    if (!rest || (this.#answers === "failed" && !this.#isCurrent)) return plain(source);
    const added = this.#text.slice(text.length);
    if (this.#answers === "late") return rest.views.concat(plain(added));
    if (!text && !this.#isStreaming) return plain(added, { class: "awaited" });
    return (this.#isStreaming && grownCode(rest.trees, source)) || rest.views;
  }
}
