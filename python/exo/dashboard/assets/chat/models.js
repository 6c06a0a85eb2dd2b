// What the Chat page knows of models and their aliases.

import { availableModels } from "../cluster.js";
import { store } from "../store.js";

/** @param {string} id */
function listing(id) {
  return store.models?.find((model) => model.id === id);
}

/**
 * The model that an alias stands for, or else the same id.
 * @param {string} id
 * @returns {string}
 */
export function resolved(id) {
  return listing(id)?.alias_of ?? id;
}

/** @param {string} model */
function card(model) {
  return listing(resolved(model)) ?? store.cluster?.cards.get(resolved(model));
}

/** @param {string} model */
export function canChat(model) {
  return card(model)?.tasks.includes("TextGeneration") ?? true;
}

/** One whose card has not come yet is left to say for itself. @param {string} model */
export function takesPictures(model) {
  return card(model)?.capabilities?.includes("vision") ?? true;
}

/** @param {string} model */
export function canToggleThinking(model) {
  return Boolean(card(model)?.capabilities?.includes("thinking_toggle"));
}

/** Those that can answer without a download, then their aliases. @param {import("../cluster.js").Cluster} cluster */
export function chatModels(cluster) {
  const models = availableModels(cluster).filter(canChat);
  const aliases = store.models?.filter(({ alias_of }) => models.includes(alias_of)) ?? [];
  return [...new Set([...models, ...aliases.map(({ id }) => id)])];
}
