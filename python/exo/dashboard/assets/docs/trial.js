// A form that sends one route's request to this node, and shows the response as it arrives.

import { bearer } from "../api.js";
import { h } from "../dom.js";
import { messageOf, redraw } from "../store.js";
import { example } from "./schema.js";

/** @typedef {import("../store.js").Json} Json */
/**
 * @typedef {object} Trial
 * @property {Record<string, string>} values The parameters.
 * @property {string | undefined} body
 * @property {string} status
 * @property {string} response
 * @property {AbortController | null} sending
 */

const MAX_CHARACTERS = 1_000_000;
/** Stop ends a request sooner. A picture can take many minutes. */
const DEADLINE_MS = 3_600_000;

/** By route. @type {Map<string, Trial>} */
const trials = new Map();

/**
 * Relative, so that a proxy may mount the node anywhere.
 * @param {Json} operation
 * @param {Record<string, string>} values
 */
function address({ path, parameters = [] }, values) {
  const query = new URLSearchParams();
  for (const { name, in: place } of parameters) {
    if (place === "path") path = path.replace(`{${name}}`, encodeURIComponent(values[name]));
    else if (values[name]) query.set(name, values[name]);
  }
  return query.size > 0 ? `.${path}?${query}` : `.${path}`;
}

/**
 * @param {Response} response
 * @param {Trial} trial
 */
async function read(response, trial) {
  const type = response.headers.get("content-type") ?? "";
  if (type.startsWith("image/")) {
    trial.response = `${type}, ${(await response.blob()).size} bytes`;
    return;
  }
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  while (reader) {
    const { done, value } = await reader.read();
    if (done) break;
    trial.response = (trial.response + value).slice(0, MAX_CHARACTERS);
    if (trial.response.length === MAX_CHARACTERS) throw new Error("the rest is too long to show");
    redraw();
  }
  if (type.startsWith("application/json") && trial.response) {
    trial.response = JSON.stringify(JSON.parse(trial.response), null, 2);
  }
}

/**
 * @param {Json} operation
 * @param {Trial} trial
 * @param {string} key
 */
async function send(operation, trial, key) {
  const sending = new AbortController();
  Object.assign(trial, { sending, status: "", response: "" });
  redraw();
  try {
    const response = await fetch(address(operation, trial.values), {
      method: operation.method,
      // Without one, the browser would add this page's password, which no other route takes.
      headers: { Authorization: bearer(key) },
      body: trial.body,
      signal: AbortSignal.any([sending.signal, AbortSignal.timeout(DEADLINE_MS)]),
    });
    trial.status = `${response.status} ${response.statusText}`;
    await read(response, trial);
  } catch (error) {
    const reason = sending.signal.aborted ? "stopped" : messageOf(error);
    trial.status = `${trial.status || "No response"}: ${reason}`;
  }
  sending.abort();
  trial.sending = null;
  redraw();
}

/**
 * @param {Json} operation
 * @param {string} key
 */
export function trialView(operation, key) {
  const schema = operation.requestBody?.content["application/json"].schema;
  const trial = trials.get(operation.name) ?? {
    values: /** @type {Record<string, string>} */ ({}),
    body: schema && JSON.stringify(example(schema), null, 2),
    status: "",
    response: "",
    sending: /** @type {AbortController | null} */ (null),
  };
  trials.set(operation.name, trial);
  const parameter = (/** @type {Json} */ { name, required }) => {
    const oninput = (/** @type {Json} */ { target }) => (trial.values[name] = target.value);
    return h("label", {}, name, h("input", { value: trial.values[name] ?? "", required, oninput }));
  };
  const oninput = (/** @type {Json} */ { target }) => (trial.body = target.value);
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    if (!trial.sending) send(operation, trial, key);
  };
  const body = { "aria-label": "Body", rows: 8, spellcheck: "false", value: trial.body, oninput };
  return h(
    "form.stack",
    { onsubmit },
    operation.parameters && h("div.row.inputs", {}, operation.parameters.map(parameter)),
    schema && h("textarea", body),
    h(
      "div.row",
      {},
      h("button.primary", { "aria-busy": Boolean(trial.sending) }, "Send"),
      trial.sending &&
        h("button", { type: "button", onclick: () => trial.sending?.abort() }, "Stop"),
      h("span", { role: "status" }, trial.status),
    ),
    trial.response && h("div.code", {}, h("pre", { tabindex: 0 }, h("code", {}, trial.response))),
  );
}
