// The stored settings of models and aliases, and the user's changes until they are saved.

import { Refusal, call, remove, route } from "./api.js";
import { SAMPLING, readField } from "./chat/sampling.js";
import { forgetCatalogue } from "./live.js";
import { Remote } from "./remote.js";

/**
 * @typedef {object} Entry An alias's, if `name` is not `model`.
 * @property {string} name
 * @property {string} model
 * @property {string | null} [system]
 * @property {Record<string, number | undefined>} [sampling]
 * @property {number | null} [context_length]
 */

const LIFE_MS = 5000;

/** A length and a seed belong to one request. */
export const SAMPLING_DEFAULTS = [
  ...SAMPLING.filter(({ name }) => !["max_tokens", "seed"].includes(name)),
  { name: "repetition_context_size", label: "Repetition window", min: 0, isWhole: true },
];
export const CONTEXT = { name: "context_length", label: "Context length", min: 1, isWhole: true };

/** @type {Remote<Entry[]>} */
const stored = new Remote();

/** What was typed in each field that has changed, by the entry's name. @type {Map<string, Record<string, string>>} */
export const drafts = new Map();

export function storedEntries() {
  const load = async (/** @type {AbortSignal} */ signal) =>
    (await call("GET", "v1/model-settings", undefined, { signal })).settings;
  return stored.follow("settings", load, { lifeMs: () => LIFE_MS });
}

/**
 * @param {Entry} entry
 * @param {string} field
 */
export function textOf(entry, field) {
  /** @type {Record<string, unknown>} */
  const fields = { ...entry, ...entry.sampling };
  return String(fields[field] ?? "");
}

/**
 * @param {Entry} entry
 * @param {string} field
 * @param {string} text
 */
export function edit(entry, field, text) {
  const draft = { ...drafts.get(entry.name), [field]: text };
  if (text === textOf(entry, field)) delete draft[field];
  if (Object.keys(draft).length) drafts.set(entry.name, draft);
  else drafts.delete(entry.name);
}

/**
 * @param {string} name
 * @returns {Promise<Entry | undefined>}
 */
async function read(name) {
  try {
    return await call("GET", route`v1/model-settings/${name}`);
  } catch (error) {
    if (!(error instanceof Refusal && error.status === 404)) throw error;
  }
}

/**
 * Shows a write at once, and has the lists read again.
 * @param {string} name
 * @param {Entry} [entry] Unset, it was deleted.
 */
function wrote(name, entry) {
  const others = stored.value?.filter((it) => it.name !== name) ?? [];
  stored.replace(entry ? [...others, entry] : others);
  forgetCatalogue();
}

/**
 * A write replaces the entry, so the changes are laid over it as it is now.
 * @param {Entry} entry
 */
export async function save({ name, model }) {
  const draft = drafts.get(name) ?? {};
  const { system, context_length, sampling = {} } = (await read(name)) ?? { name, model };
  /** @type {Record<string, number | null | undefined>} */
  const numbers = { ...sampling, context_length };
  for (const field of [...SAMPLING_DEFAULTS, CONTEXT].filter((it) => it.name in draft)) {
    const { value, fault } = readField(field, draft[field.name]);
    if (fault) throw new Error(fault);
    numbers[field.name] = value;
  }
  const { context_length: context, ...rest } = numbers;
  const body = { model, system: draft.system ?? system, sampling: rest, context_length: context };
  wrote(name, await call("PUT", route`v1/model-settings/${name}`, body));
  // What was typed meanwhile is still to be saved.
  if (drafts.get(name) === draft) drafts.delete(name);
}

/**
 * @param {string} name
 * @param {string} model
 * @returns {Promise<Entry>}
 */
export async function addAlias(name, model) {
  if (!/^[a-z\d][\w.:@-]*$/i.test(name))
    throw new Error(
      "An alias has letters, digits and . _ - : @, and starts with a letter or digit.",
    );
  const taken = await read(name);
  if (taken) throw new Error(`“${name}” is already a name of ${taken.model}.`);
  const entry = await call("PUT", route`v1/model-settings/${name}`, { model });
  wrote(entry.name, entry);
  return entry;
}

/** @param {string} name */
export async function deleteEntry(name) {
  await remove(route`v1/model-settings/${name}`);
  drafts.delete(name);
  wrote(name);
}
