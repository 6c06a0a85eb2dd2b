// The form for a model's defaults, and for those of each of its aliases.

import { makesImages } from "../cluster.js";
import { h } from "../dom.js";
import { shortName } from "../format.js";
import { act } from "../live.js";
import * as settings from "../model-settings.js";
import { messageOf, redraw, store } from "../store.js";
import { button, destructive, sentence } from "../widgets.js";

/** @typedef {import("../model-settings.js").Entry} Entry */
/** @typedef {import("../store.js").Json} Json */

/** `shown` names the entry in the form. A fault stands until its form is changed. */
const FRESH = { shown: "", fault: "", alias: "", aliasFault: "" };
const page = { ...FRESH };

/** Called when another model opens. Unsaved changes stay with the entry that they are for. */
export function forgetSettingsForm() {
  Object.assign(page, FRESH);
}

/**
 * @param {Json} model
 * @param {import("../cluster.js").Cluster} cluster
 */
export function modelSettings(model, cluster) {
  const { value: all, error } = settings.storedEntries();
  const own = all?.find(({ name }) => name === model.id) ?? { name: model.id, model: model.id };
  const aliases = (all ?? [])
    .filter((it) => it.model === model.id && it !== own)
    .sort((a, b) => a.name.localeCompare(b.name));
  const shown = aliases.find(({ name }) => name === page.shown) ?? own;
  const tabs = [own, ...aliases].map((entry) =>
    button(shortName(entry.name), () => Object.assign(page, { shown: entry.name, fault: "" }), {
      key: entry.name,
      "aria-pressed": entry === shown,
    }),
  );
  const isRunning = cluster.instances.some((it) => it.model === model.id);
  const content = all && [
    aliases.length > 0 && h("div.segments", { role: "group", "aria-label": "Settings of" }, tabs),
    entryForm(shown, own, model, isRunning),
    aliasForm(model.id),
  ];
  return h(
    "details.defaults",
    {},
    h("summary", {}, "Settings and aliases"),
    h("div.card.stack", {}, content ?? h("p.muted", {}, sentence(error || "Reading them…"))),
  );
}

/**
 * Runs a form's work, and shows what goes wrong beside the form.
 * @param {"fault" | "aliasFault"} fault
 * @param {string} name
 * @param {() => Promise<unknown>} work
 */
function submitter(fault, name, work) {
  return (/** @type {Event} */ event) => {
    event.preventDefault();
    page[fault] = "";
    act(name, () =>
      work().catch((error) => {
        // The form has gone, so it is said above the page.
        if (!document.contains(/** @type {Node} */ (event.target))) throw error;
        page[fault] = messageOf(error);
      }),
    );
  };
}

/**
 * @param {Entry} entry
 * @param {Entry} own The model's, which an alias inherits from.
 * @param {Json} model
 * @param {boolean} isRunning
 */
function entryForm(entry, own, model, isRunning) {
  const isAlias = entry !== own;
  const draft = settings.drafts.get(entry.name);
  const field = (/** @type {string} */ name, /** @type {string} */ unset) => ({
    value: draft?.[name] ?? settings.textOf(entry, name),
    placeholder: (isAlias && settings.textOf(own, name)) || unset,
    oninput: (/** @type {any} */ { target }) => {
      settings.edit(entry, name, target.value);
      page.fault = "";
      redraw();
    },
  });
  const labelled = (/** @type {string} */ label, /** @type {import("../dom.js").View} */ control) =>
    h("label", {}, h("span.muted.small", {}, label), control);
  const number = (/** @type {import("../chat/sampling.js").Field} */ it, unset = "Default") => {
    // A phone's keypads have no minus sign.
    const inputmode = it.min < 0 ? "text" : it.isWhole ? "numeric" : "decimal";
    return labelled(
      it.label,
      h("input", { ...field(it.name, unset), inputmode, autocomplete: "off" }),
    );
  };
  const generates = model.tasks.includes("TextGeneration");
  const hasContext = !isAlias && !makesImages(model.tasks);
  const longest = model.max_context_length ?? model.context_length;
  const numbers = [
    ...(hasContext ? [number(settings.CONTEXT, longest ? `Up to ${longest}` : "Default")] : []),
    ...(generates ? settings.SAMPLING_DEFAULTS.map((it) => number(it)) : []),
  ];
  if (!numbers.length && !isAlias) return null;
  const prompt = h("textarea", { ...field("system", "None"), rows: 2, dir: "auto" });
  const saving = `save ${entry.name}`;
  const discard = () => {
    settings.drafts.delete(entry.name);
    page.fault = "";
  };
  const controls = numbers.length > 0 && [
    h(
      "button",
      { class: draft && "primary", disabled: !draft, "aria-busy": store.busy.has(saving) },
      "Save",
    ),
    draft && button("Discard changes", discard),
  ];
  return h(
    "form.stack",
    { key: entry.name, onsubmit: submitter("fault", saving, () => settings.save(entry)) },
    numbers.length > 0 && h("p.muted.small", {}, scope(entry, hasContext && isRunning)),
    generates && labelled("System prompt", prompt),
    h("div.numbers", {}, numbers),
    page.fault && h("p.error", { role: "alert" }, sentence(page.fault)),
    h(
      "div.row.apart",
      {},
      h("div.row", {}, controls),
      isAlias && destructive("Delete the alias", `unalias ${entry.name}`, deleting(entry)),
    ),
  );
}

/**
 * @param {Entry} entry
 * @param {boolean} keepsContext Whether an instance runs with the context that it was given.
 */
function scope({ name, model }, keepsContext) {
  if (name !== model) return `For requests that name “${name}”. An empty field takes the model’s.`;
  const later = keepsContext ? " A new context length applies from the next launch." : "";
  return `For every client’s requests, unless they give their own.${later}`;
}

/**
 * @param {Entry} entry
 * @returns {import("../widgets.js").Removal}
 */
function deleting({ name, model }) {
  const details = [
    "Its system prompt and its other settings go, and requests that name it fail.",
    `${shortName(model)} and its files stay.`,
  ];
  const work = () => settings.deleteEntry(name);
  return { text: `Delete the alias “${name}”?`, action: "Delete", details, work };
}

/** @param {string} model */
function aliasForm(model) {
  const add = async () => {
    const { name } = await settings.addAlias(page.alias.trim(), model);
    Object.assign(page, FRESH, { shown: name });
  };
  const oninput = (/** @type {any} */ { target }) => {
    Object.assign(page, { alias: target.value, aliasFault: "" });
    redraw();
  };
  const field = { "aria-label": "New alias", placeholder: "Another name, such as gpt-4o" };
  const plain = { autocomplete: "off", autocapitalize: "none", spellcheck: "false" };
  return h(
    "form.stack.new-alias",
    { onsubmit: submitter("aliasFault", "add alias", add) },
    h(
      "div.row",
      {},
      h("input", { ...field, ...plain, value: page.alias, oninput, required: true }),
      h("button", { "aria-busy": store.busy.has("add alias") }, "Add an alias"),
    ),
    page.aliasFault && h("p.error", { role: "alert" }, sentence(page.aliasFault)),
  );
}
