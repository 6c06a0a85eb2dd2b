// The catalogue: what fits, how fast it would run, and a search that reaches the Hub.

import { call, route } from "../api.js";
import { availableModels } from "../cluster.js";
import { h } from "../dom.js";
import { bytes, count, joined, predictedSpeed, shortName } from "../format.js";
import { messageOf, redraw, store } from "../store.js";
import { action, badge, button, sentence } from "../widgets.js";
import { loadPreviews, modelDetails } from "./model.js";

/** @typedef {import("../store.js").Json} Json */
/** @typedef {import("../cluster.js").Cluster} Cluster */

const FILTERS = ["All", "Fits", "Downloaded"];

const page = {
  query: "",
  filter: "All",
  /** The model whose details show. */
  open: "",
  /** @type {{ query: string, results?: Json[], error?: string } | null} */
  hub: null,
};

/**
 * A link to this page with a search filled in.
 * @param {string} label
 * @param {string} query
 */
export function modelsLink(label, query) {
  const onclick = () => void Object.assign(page, { query, filter: "All", hub: null });
  return h("a", { href: "#/models", onclick }, label);
}

/** @param {Json} model */
function imageTraits({ tasks }) {
  const generates = tasks.includes("TextToImage") && "makes images";
  return [generates, tasks.includes("ImageToImage") && "edits images"].filter(Boolean);
}

/** @param {string} id */
function toggle(id) {
  page.open = page.open === id ? "" : id;
  if (page.open) loadPreviews(id);
}

/** @param {Event} event */
async function searchHub(event) {
  event.preventDefault();
  /** @type {typeof page.hub} */
  const search = (page.hub = { query: page.query.trim() });
  redraw();
  try {
    search.results = await call("GET", route`models/search?query=${search.query}`);
  } catch (error) {
    search.error = messageOf(error);
  }
  redraw();
}

/** @param {Cluster} cluster */
function matching(cluster) {
  const words = page.query.toLowerCase().split(/\s+/);
  const available = new Set(availableModels(cluster));
  const fits = (/** @type {Json} */ model) => !model.estimate?.error || available.has(model.id);
  const passes = (/** @type {Json} */ model) =>
    page.filter === "All" || (page.filter === "Fits" ? fits(model) : available.has(model.id));
  const text = (/** @type {Json} */ model) =>
    [model.id, model.base_model, model.family, ...model.capabilities, ...imageTraits(model)]
      .join(" ")
      .toLowerCase();
  const tier = (/** @type {Json} */ model) => (available.has(model.id) ? 0 : fits(model) ? 1 : 2);
  return (store.models ?? [])
    .filter((model) => passes(model) && words.every((word) => text(model).includes(word)))
    .sort((a, b) => tier(a) - tier(b) || a.storage_size_megabytes - b.storage_size_megabytes);
}

/** @param {Cluster} cluster */
export function modelsView(cluster) {
  const oninput = (/** @type {{ target: HTMLInputElement }} */ { target }) => {
    Object.assign(page, { query: target.value, hub: null });
    redraw();
  };
  const field = { type: "search", "aria-label": "Search models", placeholder: "Search models" };
  const filters = FILTERS.map((name) =>
    button(name, () => (page.filter = name), { "aria-pressed": page.filter === name }),
  );
  const rows = matching(cluster).map((model) => modelRow(model, cluster));
  const none = store.models ? "No model in the catalogue matches." : "Reading the catalogue…";
  return h(
    "div.page",
    {},
    h("h1.unseen", {}, "Models"),
    h(
      "form.row.search",
      { role: "search", onsubmit: searchHub },
      h("input", { ...field, value: page.query, oninput, spellcheck: "false" }),
      h("button", {}, "Search the Hub"),
      h("div.segments", { role: "group", "aria-label": "Show" }, filters),
    ),
    page.hub && hubResults(page.hub),
    rows.length
      ? h("ul.card.flush.list", { "aria-label": "Catalogue" }, rows)
      : h("p.card.muted", {}, none),
  );
}

/**
 * @param {Json} model
 * @param {Cluster} cluster
 */
function modelRow(model, cluster) {
  const { id, estimate } = model;
  const isOpen = page.open === id;
  const traits = model.capabilities.filter((/** @type {string} */ it) =>
    /^(thinking|vision|code|embedding|reranking)$/.test(it),
  );
  const facts = joined(
    bytes(model.storage_size_megabytes * 2 ** 20),
    model.quantization,
    ...traits,
    ...imageTraits(model),
    id.split("/")[0],
  );
  const speed = estimate && predictedSpeed(model.tasks, estimate);
  const fit = estimate?.error
    ? "Does not fit"
    : estimate && joined(`Fits ${count(estimate.nodes, "node")}`, speed);
  const summary = [
    h("span.title", {}, h("b", {}, shortName(id)), h("span.muted.small", {}, facts)),
    h(
      "span.row",
      {},
      standing(id, cluster),
      h("span.fit", { class: estimate?.error && "muted" }, fit),
    ),
  ];
  return h(
    "li",
    { key: id },
    button(summary, () => toggle(id), { class: "summary", "aria-expanded": isOpen }),
    isOpen && modelDetails(model, cluster),
  );
}

/**
 * @param {string} id
 * @param {Cluster} cluster
 */
function standing(id, { instances, downloads }) {
  const own = downloads.filter(({ model }) => model === id);
  const running = own.find(({ kind }) => kind === "running");
  const instance = instances.find(({ model }) => model === id);
  if (instance) return badge(instance.status);
  if (running)
    return badge({
      label: "Downloading",
      tone: "busy",
      fraction: running.done / (running.total || 1),
    });
  return own.some(({ kind }) => kind === "complete") && h("span.tag", {}, "Downloaded");
}

/** @param {NonNullable<typeof page.hub>} search */
function hubResults({ query, results, error }) {
  const add = async (/** @type {string} */ id) => {
    const added = await call("POST", "models/add", { model_id: id });
    Object.assign(page, { query: added.id, filter: "All", hub: null, open: "" });
    toggle(added.id);
  };
  // A full id can be added even where the search is not served.
  const found =
    results?.length || !/^[\w.-]+\/[\w.-]+$/.test(query) ? (results ?? []) : [{ id: query }];
  const rows = found.map(({ id, downloads }) =>
    h(
      "li.summary",
      { key: id },
      h(
        "span.title",
        {},
        h("b", {}, id),
        downloads > 0 && h("span.muted.small", {}, count(downloads, "download")),
      ),
      action("Add", `add ${id}`, () => add(id), { "aria-label": `Add ${id}` }),
    ),
  );
  const none = results ? "Nothing on the Hub matches." : "Searching…";
  return h(
    "section.stack",
    {},
    h("h2", {}, "On the Hub"),
    error && h("p.alert", {}, h("span", {}, sentence(error))),
    rows.length
      ? h("ul.card.flush.list", { "aria-label": "On the Hub" }, rows)
      : !error && h("p.muted", {}, none),
  );
}
