// A reply as its tokens, each shaded by the probability that the model gave it.

import { h } from "../../dom.js";
import { redraw } from "../../store.js";
import { button } from "../../widgets.js";

/** @typedef {import("../../chat/records.js").Token} Token */
/** @typedef {import("../../chat/records.js").Message} Message */
/** @typedef {{ id: string, index: number, isPinned: boolean }} Choice */

/** Each shade is for the probabilities above its floor. */
const SHADES = [
  { floor: 0.8, name: "sure", label: "over 80%" },
  { floor: 0.5, name: "likely", label: "50–80%" },
  { floor: 0.2, name: "unsure", label: "20–50%" },
  { floor: -1, name: "unlikely", label: "under 20%" },
];
/** @type {Record<string, number>} */
const STEPS = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity };

/** The token whose alternatives are shown. @type {Choice | undefined} */
let picked;
/** A view that is the same object as before is not compared again. @type {WeakMap<Token, import("../../dom.js").View>} */
const spans = new WeakMap();

// The card of alternatives is fixed to the window, so it must be told that its token has moved.
addEventListener("scroll", () => picked && redraw(), true);
addEventListener("pointerdown", ({ target }) => {
  if (picked && !(target instanceof Element && target.closest(".tokens, .alternatives")))
    pick(undefined);
});

/** @param {Choice | undefined} next */
function pick(next) {
  picked = next;
  redraw();
}

/** @param {number} logprob */
function chance(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.05 ? "<0.1%" : `${value.toFixed(1)}%`;
}

/** With its white space in sight. @param {string} text */
function spelled(text) {
  return text.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "⇥") || "(end)";
}

/**
 * @param {Token} token
 * @param {number} index
 * @param {boolean} isPicked
 */
function tokenView(token, index, isPicked) {
  const [text, logprob] = token;
  const shade = SHADES.find(({ floor }) => Math.exp(logprob) > floor)?.name;
  const span = spans.get(token) ?? h("span", { class: shade, "data-token": index }, text);
  spans.set(token, span);
  return isPicked ? h("span.picked", span.props, text) : span;
}

/** Beside the token, on the side that has more room. @param {Element} span */
function placeBy(span) {
  const { left, top, bottom } = [...span.getClientRects()].at(-1) ?? new DOMRect();
  const side =
    top > innerHeight / 2 ? { bottom: `${innerHeight - top}px` } : { top: `${bottom}px` };
  return { "--left": `${left}px`, ...side };
}

/**
 * @param {Message} message
 * @param {number} index
 * @param {((start: Token[]) => unknown) | undefined} regenerateFrom
 */
function alternatives({ id, tokens = [], content, reasoning }, index, regenerateFrom) {
  const span = document.querySelector(`[data-id="${id}"] [data-token="${index}"]`);
  if (!span || !tokens[index]) return null;
  const [text, logprob, likeliest] = tokens[index];
  const rows = likeliest.map(([other, score]) =>
    h(
      "li.row.apart",
      {
        class: score === logprob && other === text && "chosen",
        style: { "--share": `${100 * Math.exp(score)}%` },
      },
      h("code", {}, spelled(other)),
      chance(score),
    ),
  );
  const start = tokens.slice(0, index);
  const canStart = !reasoning && content.startsWith(start.map(([it]) => it).join(""));
  const again = () => {
    picked = undefined;
    regenerateFrom?.(start);
  };
  return h(
    "div.card.alternatives.small",
    { role: "status", style: placeBy(span) },
    h("p.row.apart", {}, h("code", {}, spelled(text)), h("b", {}, chance(logprob))),
    h("p.muted", {}, `Log probability ${logprob.toFixed(3)}`),
    h("ul", { "aria-label": "Likeliest tokens" }, rows),
    regenerateFrom && canStart && button("Regenerate from here", again, { class: "quiet" }),
  );
}

/**
 * @param {Message} message
 * @param {(start: Token[]) => unknown} [regenerateFrom]
 */
export function heatmap(message, regenerateFrom) {
  const { id, tokens = [] } = message;
  const here = () => (picked?.id === id ? picked : undefined);
  const pickTarget = (/** @type {any} */ { target }, /** @type {boolean} */ isPinned) => {
    if (target.dataset.token) pick({ id, index: Number(target.dataset.token), isPinned });
  };
  const onkeydown = (/** @type {KeyboardEvent & { target: HTMLElement }} */ event) => {
    if (event.key === "Escape" && here()) {
      event.preventDefault();
      return pick(undefined);
    }
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    const index = Math.min(
      Math.max((here()?.index ?? -1) + STEPS[event.key], 0),
      tokens.length - 1,
    );
    event.target.querySelector(`[data-token="${index}"]`)?.scrollIntoView({ block: "nearest" });
    pick({ id, index, isPinned: true });
  };
  const text = {
    tabindex: 0,
    role: "group",
    "aria-label": "Tokens. The left and right arrows show their alternatives",
    onpointerover: (/** @type {PointerEvent} */ event) =>
      event.pointerType === "touch" || here()?.isPinned || pickTarget(event, false),
    onclick: (/** @type {MouseEvent} */ event) => pickTarget(event, true),
  };
  const key = SHADES.map(({ name, label }) => h("span", { class: name }, label));
  const index = here()?.index;
  return h(
    "div.heatmap",
    {
      key: `heatmap ${id}`,
      onkeydown,
      onpointerleave: () => here()?.isPinned === false && pick(undefined),
    },
    h(
      "p.tokens",
      text,
      tokens.map((token, at) => tokenView(token, at, at === index)),
    ),
    index !== undefined && alternatives(message, index, regenerateFrom),
    h("p.row.small.shades", { "aria-label": "Probability" }, key),
  );
}
