// What every view shares, and the way to ask for the page to be drawn again.

/** @typedef {Record<string, any>} Json */
/**
 * @typedef {object} Question
 * @property {string} text
 * @property {string} action
 * @property {string[]} details
 * @property {(agreed: boolean) => void} resolve
 */

export const store = {
  /** @type {import("./cluster.js").Cluster | null} */
  cluster: null,
  /** `/models`, each with its `estimate` once that has arrived. @type {Json[] | null} */
  models: null,
  /** Why `models` is still unset. */
  catalogueError: "",
  onboarded: true,
  disaggregation: false,
  /** Why the node cannot be reached; empty while it can. */
  offline: "",
  needsKey: false,
  /** The key that the node last refused. */
  refusedKey: "",
  /** @type {string[]} */
  notices: [],
  /** @type {Question | null} */
  question: null,
  /** The names of the actions that are under way. @type {Set<string>} */
  busy: new Set(),
};

/** A stream waits this many times as long as the last drawing took, before it asks for another. */
const REST_FACTOR = 3;

let draw = () => {};
let scheduled = false;
let isResting = false;
let restUntil = 0;

/** @param {() => void} callback */
export function onRedraw(callback) {
  draw = callback;
}

/** Draws at the next frame, however often it is called before then. */
export function redraw() {
  if (scheduled) return;
  scheduled = true;
  requestAnimationFrame(() => {
    scheduled = false;
    const began = performance.now();
    draw();
    const ended = performance.now();
    restUntil = ended + REST_FACTOR * (ended - began);
  });
}

/** `redraw` for a stream. When drawing is slow, it leaves time for scrolling and typing. */
export function redrawPaced() {
  if (scheduled || isResting) return;
  isResting = true;
  setTimeout(() => {
    isResting = false;
    redraw();
  }, restUntil - performance.now());
}

/** @param {unknown} error */
export function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {unknown} error */
export function notify(error) {
  store.notices = [...new Set([...store.notices, messageOf(error)])].slice(-3);
  redraw();
}

/** @param {string | undefined} text A notice. */
export function dismiss(text) {
  store.notices = store.notices.filter((other) => other !== text);
}

/**
 * @param {string} text
 * @param {string} action The label of the button that agrees.
 * @param {string[]} details What will be lost.
 * @returns {Promise<boolean>}
 */
export function ask(text, action, details = []) {
  return new Promise((resolve) => {
    store.question = { text, action, details, resolve };
    redraw();
  });
}
