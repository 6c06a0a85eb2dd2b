// A conversation's own settings.

import { update } from "../../chat/actions.js";
import { exists, header } from "../../chat/history.js";
import { SAMPLING, readField } from "../../chat/sampling.js";
import { h } from "../../dom.js";
import { iconButton } from "./icons.js";
import { exportButtons } from "./list.js";

/** Whether any differs from the model's own. @param {string} id */
export function hasSettings(id) {
  const { system, sampling, logprobs } = header(id);
  return logprobs || [system, ...Object.values(sampling)].some((it) => it.trim());
}

/**
 * @param {string} id
 * @param {import("../../chat/sampling.js").Field} field
 */
function samplingField(id, field) {
  const { name, label, min, isWhole } = field;
  const value = header(id).sampling[name] ?? "";
  const oninput = (/** @type {any} */ { target }) =>
    update(id, { sampling: { ...header(id).sampling, [name]: target.value } });
  // A phone's keypad for numbers has no minus sign.
  const inputmode = isWhole ? "numeric" : min < 0 ? "text" : "decimal";
  const isInvalid = Boolean(readField(field, value).fault);
  const props = { value, oninput, inputmode, placeholder: "Default", "aria-invalid": isInvalid };
  return h("label", {}, label, h("input", props));
}

/**
 * @param {string} id
 * @param {() => void} close
 */
export function settingsPanel(id, close) {
  const { title, system, sampling, logprobs } = header(id);
  const text = (/** @type {"title" | "system"} */ name) => ({
    dir: "auto",
    oninput: (/** @type {any} */ { target }) => update(id, { [name]: target.value }),
  });
  const faults = SAMPLING.map((field) => readField(field, sampling[field.name]).fault);
  const onchange = (/** @type {any} */ { target }) => update(id, { logprobs: target.checked });
  const prompt = { ...text("system"), value: system, placeholder: "Default" };
  const mounted = (/** @type {HTMLElement} */ panel) => panel.focus();
  return h(
    "aside.chat-settings",
    { key: "settings", "aria-labelledby": "chat-settings", tabindex: -1, mounted },
    h(
      "div.row.apart",
      {},
      h("h2", { id: "chat-settings" }, "This conversation"),
      iconButton("close", "Close", close),
    ),
    exists(id) && h("label", {}, "Title", h("input", { ...text("title"), value: title })),
    h("label", {}, "System prompt", h("textarea", prompt)),
    h(
      "div.sampling",
      {},
      SAMPLING.map((field) => samplingField(id, field)),
    ),
    h("p.error.small", { role: "status" }, faults.filter(Boolean).join(" ")),
    h("p.muted.small", {}, "An empty field leaves the choice to the model's own defaults."),
    h(
      "div",
      {},
      h(
        "label.row",
        {},
        h("input", { type: "checkbox", checked: logprobs, onchange }),
        "Record token probabilities",
      ),
      h(
        "p.muted.small",
        {},
        "New replies get a heatmap. They are a little slower, and take more storage.",
      ),
    ),
    exists(id) && exportButtons("Export", () => [header(id)]),
  );
}
