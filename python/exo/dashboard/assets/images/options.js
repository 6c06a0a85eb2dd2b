// The settings of a request for pictures: which a model takes, and what the user chose.

import { setSetting, setting } from "../settings.js";

/** @typedef {import("../store.js").Json} Json */
/**
 * @typedef {object} Option
 * @property {string} name The request's field.
 * @property {string} label
 * @property {string[]} [choices] Without them it is typed in, and belongs to one model.
 * @property {string} [initial] Otherwise the first choice, or nothing.
 * @property {string} [hint] What leaving it empty means.
 * @property {"numeric" | "decimal"} [keys] Set for a number.
 * @property {(card: Json, isPipelined: boolean) => boolean} [suits] Unset, every model takes it.
 */

const SQUARES = ["256x256", "512x512", "768x768", "1024x1024"];
const OBLONGS = ["1024x768", "768x1024", "1536x1024", "1024x1536", "1344x768", "768x1344"];

/** @type {Option[]} */
const OPTIONS = [
  { name: "size", label: "Size", choices: ["auto", ...SQUARES, ...OBLONGS] },
  { name: "quality", label: "Quality", choices: ["low", "medium", "high"], initial: "medium" },
  { name: "n", label: "Pictures", choices: ["1", "2", "3", "4", "8"], keys: "numeric" },
  {
    name: "partial_images",
    label: "Previews",
    choices: ["0", "1", "2", "3"],
    initial: "2",
    keys: "numeric",
  },
  { name: "output_format", label: "Format", choices: ["png", "jpeg", "webp"] },
  { name: "seed", label: "Seed", hint: "Random", keys: "numeric" },
  { name: "num_inference_steps", label: "Steps", hint: "By quality", keys: "numeric" },
  {
    name: "guidance",
    label: "Guidance",
    hint: "The model’s",
    keys: "decimal",
    suits: (card) => card.usesCfg || card.capabilities.includes("embedded_guidance"),
  },
  {
    name: "num_sync_steps",
    label: "Exact steps",
    hint: "The model’s",
    keys: "numeric",
    suits: (_, isPipelined) => isPipelined,
  },
  { name: "negative_prompt", label: "Negative prompt", suits: (card) => card.usesCfg },
];

/**
 * @param {string} model
 * @param {import("../cluster.js").Cluster} cluster
 */
export function optionsOf(model, { cards, instances }) {
  const card = cards.get(model);
  const isPipelined = instances.some((it) => it.model === model && it.stages > 1);
  return OPTIONS.filter(({ suits }) => !suits || (card && suits(card, isPipelined)));
}

/**
 * @param {Option} option
 * @param {string} model
 */
function keyOf({ name, choices }, model) {
  return choices ? `image.${name}` : `image.${name}.${model}`;
}

/**
 * @param {Option} option
 * @param {string} model
 */
export function valueOf(option, model) {
  const { choices, initial } = option;
  const saved = setting(keyOf(option, model));
  return !choices || choices.includes(saved) ? saved : (initial ?? choices[0]);
}

/**
 * @param {Option} option
 * @param {string} model
 * @param {string} value
 */
export function choose(option, model, value) {
  setSetting(keyOf(option, model), value);
}

/**
 * The request's fields. What should be a number and is not goes as text, for the node to refuse.
 * @param {Option[]} options
 * @param {string} model
 * @returns {Record<string, string | number>}
 */
export function fieldsOf(options, model) {
  const entries = options.flatMap((option) => {
    const text = valueOf(option, model).trim();
    // Some keyboards have only a decimal comma.
    const number = option.keys ? Number(text.replace(",", ".")) : NaN;
    const isExact = Math.abs(number) <= Number.MAX_SAFE_INTEGER;
    return text ? [[option.name, isExact ? number : text]] : [];
  });
  return Object.fromEntries(entries);
}
