// The small parts that several views use.

import { h } from "./dom.js";
import { percent } from "./format.js";
import { act } from "./live.js";
import { ask, notify, redraw, store } from "./store.js";

/** @typedef {import("./dom.js").Child} Child */
/** @typedef {import("./dom.js").Props} Props */
/**
 * @typedef {object} Removal
 * @property {string} text The question that is asked first.
 * @property {string} action The label of the button that agrees.
 * @property {(string | false)[]} details What will go.
 * @property {() => Promise<unknown>} work
 */

const COPIED_MS = 1500;

/**
 * @param {Child} label
 * @param {(event: any) => unknown} onclick
 * @param {Props} props
 */
export function button(label, onclick, props = {}) {
  const handle = (/** @type {Event} */ event) => {
    onclick(event);
    redraw();
  };
  return h("button", { type: "button", onclick: handle, ...props }, label);
}

/**
 * A button that changes the cluster. It is not `disabled` meanwhile, which would drop its focus.
 * @param {string} label
 * @param {string} name The same for the buttons that do the same thing.
 * @param {() => Promise<unknown>} work
 * @param {Props} props
 */
export function action(label, name, work, props = {}) {
  return changeButton(label, name, () => act(name, work), props);
}

/**
 * An `action` that asks first.
 * @param {string} label
 * @param {string} name
 * @param {Removal} removal
 * @param {Props} props
 */
export function destructive(label, name, { text, action, details, work }, props = {}) {
  const said = details.filter((it) => it !== false);
  const run = async () => (await ask(text, action, said)) && act(name, work);
  return changeButton(label, name, run, props);
}

/**
 * @param {string} label
 * @param {string} name
 * @param {() => unknown} run
 * @param {Props} props
 */
function changeButton(label, name, run, props) {
  // By a double click's second half, the button may do the opposite, or the same again.
  const onclick = (/** @type {MouseEvent} */ { detail }) =>
    detail < 2 && !store.busy.has(name) && run();
  return button(label, onclick, { "aria-busy": store.busy.has(name), ...props });
}

/** @param {string} text */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on another machine's plain HTTP has no clipboard object.
  const fill = (/** @type {ClipboardEvent} */ event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) throw new Error("The browser does not allow copying. Select the text instead.");
}

/** @param {string} text */
export function copyButton(text) {
  const onclick = async (/** @type {{ currentTarget: HTMLElement }} */ { currentTarget }) => {
    await copy(text);
    currentTarget.dataset.copied = "";
    setTimeout(() => delete currentTarget.dataset.copied, COPIED_MS);
  };
  return button("Copy", (event) => onclick(event).catch(notify), { class: "quiet copy" });
}

/**
 * @param {string} label
 * @param {number} fraction
 * @param {"meter" | "progressbar"} role
 */
export function bar(label, fraction, role = "progressbar") {
  const within = Math.min(Math.max(fraction, 0), 1);
  const props = { role, "aria-label": label, "aria-valuenow": Math.round(within * 100) };
  return h("div.bar", props, h("div", { style: { width: percent(within) } }));
}

/** @param {import("./cluster.js").Status} status */
export function badge({ label, tone, fraction }) {
  const text = fraction === undefined ? label : `${label} ${percent(fraction)}`;
  return h("span.badge", { class: tone }, text);
}

/** @param {import("./cluster.js").Machine} node */
export function nodeName({ name, colour }) {
  return h("bdi.node-name", { style: { "--node": colour } }, name);
}

/** The model from first layer to last, coloured by node. @param {import("./cluster.js").Rank[]} ranks */
export function strip(ranks) {
  const parts = ranks.map(({ node, share, part }) =>
    h("div", { title: `${node.name}: ${part}`, style: { flex: share, background: node.colour } }),
  );
  return h("div.strip", { "aria-hidden": true }, parts);
}

/** A message from the node, whose commands are in backticks. @param {string} text */
export function sentence(text) {
  // A first word that is a name, such as a node's, a model's id or exo, keeps its case.
  const isNode = store.cluster?.nodes.some(({ name }) => text.startsWith(`${name} `));
  const capitalised = isNode
    ? text
    : text.replace(/^(?!exo )[a-z](?=[a-z]* )/, (first) => first.toUpperCase());
  const parts = capitalised.split(/`([^`]+)`/);
  return parts.map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/**
 * @param {string} label
 * @param {string[]} choices
 * @param {string} value
 * @param {(choice: string) => void} choose
 * @param {(choice: string) => string} name
 */
export function select(label, choices, value, choose, name = (choice) => choice) {
  const onchange = (/** @type {{ target: HTMLSelectElement }} */ { target }) => {
    choose(target.value);
    redraw();
  };
  const options = choices.map((it) => h("option", { key: it, value: it }, name(it)));
  return h("select", { "aria-label": label, value, onchange }, options);
}
