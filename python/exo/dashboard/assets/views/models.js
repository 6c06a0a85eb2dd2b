// The catalogue: what is here, what fits, and how fast it would run.

import { hasFiles, progressOf } from "../cluster.js";
import { h } from "../dom.js";
import { bytes, count, joined, predictedSpeed, shortName } from "../format.js";
import { redraw, store } from "../store.js";
import { badge, button, sentence } from "../widgets.js";
import { hubResults } from "./hub-search.js";
import { modelDetails } from "./model.js";
import { forgetSettingsForm } from "./model-settings.js";
import { correctedEstimate, forgetPlacements } from "./placements.js";

/** @typedef {import("../store.js").Json} Json */
/** @typedef {import("../cluster.js").Cluster} Cluster */

const FILTERS = ["All", "Fits", "Downloaded"];

const page = {
  query: "",
  filter: "All",
  /** The model whose details show. */
  open: "",
  /** The rows as they were when a model opened, which keep their places. @type {string[]} */
  held: [],
  /** @type {{ query: string } | null} */
  hub: null,
};

/** @param {Partial<typeof page>} view */
function look(view) {
  Object.assign(page, view, { held: [] });
  redraw();
}

/** @param {string} id Empty closes the one that is open. */
function open(id) {
  page.open = id;
  forgetPlacements();
  forgetSettingsForm();
}

/**
 * A link to this page with a search filled in.
 * @param {string} label
 * @param {string} query
 */
export function modelsLink(label, query) {
  const onclick = () => look({ query, filter: "All", hub: null });
  return h("a", { href: "#/models", onclick }, label);
}

/** @param {Json} model */
function imageTraits({ tasks }) {
  const generates = tasks.includes("TextToImage") && "makes images";
  return [generates, tasks.includes("ImageToImage") && "edits images"].filter(Boolean);
}

/** @param {Json} model */
function aliasesOf({ id }) {
  return store.models?.filter(({ alias_of }) => alias_of === id).map((it) => it.id) ?? [];
}

/** @param {Cluster} cluster */
function matching({ instances, downloads }) {
  const words = page.query.toLowerCase().split(/\s+/);
  const running = new Set(instances.filter((it) => it.ranks.length).map(({ model }) => model));
  const here = new Set([...instances, ...downloads.filter(hasFiles)].map(({ model }) => model));
  const fits = (/** @type {Json} */ model) => running.has(model.id) || !estimateOf(model)?.error;
  const passes = (/** @type {Json} */ model) =>
    page.filter === "All" ||
    (page.filter === "Fits" ? fits(model) : here.has(model.id)) ||
    (model.id === page.open && page.held.includes(model.id));
  const text = (/** @type {Json} */ model) =>
    [
      model.id,
      model.base_model,
      model.family,
      ...model.capabilities,
      ...imageTraits(model),
      ...aliasesOf(model),
    ]
      .join(" ")
      .toLowerCase();
  const place = (/** @type {Json} */ { id }) =>
    page.held.includes(id) ? page.held.indexOf(id) : page.held.length;
  const tier = (/** @type {Json} */ model) =>
    [running.has(model.id), here.has(model.id), fits(model), true].indexOf(true);
  const models = (store.models ?? [])
    .filter(
      (model) =>
        !model.alias_of && passes(model) && words.every((word) => text(model).includes(word)),
    )
    .sort(
      (a, b) =>
        place(a) - place(b) ||
        tier(a) - tier(b) ||
        a.storage_size_megabytes - b.storage_size_megabytes,
    );
  const ids = models.map(({ id }) => id);
  page.held = ids.includes(page.open) ? ids : [];
  return models;
}

/** @param {Json} model */
function estimateOf(model) {
  return model.id === page.open ? correctedEstimate(model) : model.estimate;
}

/** @param {Cluster} cluster */
export function modelsView(cluster) {
  const oninput = (/** @type {{ target: HTMLInputElement }} */ { target }) =>
    look({ query: target.value, hub: null });
  const onsubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    look({ hub: { query: page.query.trim() } });
  };
  const show = (/** @type {string} */ id) => {
    open(id);
    look({ query: id, filter: "All", hub: null });
  };
  const field = { type: "search", "aria-label": "Search models", placeholder: "Search models" };
  const filters = FILTERS.map((filter) =>
    button(filter, () => look({ filter }), { "aria-pressed": page.filter === filter }),
  );
  const rows = matching(cluster).map((model) => modelRow(model, cluster));
  return h(
    "div.page",
    {},
    h("h1.unseen", {}, "Models"),
    h(
      "form.row.search",
      { role: "search", onsubmit },
      h("input", { ...field, value: page.query, oninput, spellcheck: "false" }),
      h("button", {}, "Search the Hub"),
      h("div.segments", { role: "group", "aria-label": "Show" }, filters),
    ),
    page.hub && hubResults(page.hub, show),
    rows.length
      ? h("ul.card.flush.list", { "aria-label": "Catalogue" }, rows)
      : h("p.card.muted", {}, whyNone()),
  );
}

function whyNone() {
  if (!store.models) return sentence(store.catalogueError || "Reading the catalogue…");
  if (page.query.trim()) return "No model in the catalogue matches.";
  return page.filter === "Downloaded" ? "No model is downloaded yet." : "No model fits.";
}

/**
 * @param {Json} model
 * @param {Cluster} cluster
 */
function modelRow(model, cluster) {
  const { id } = model;
  const isOpen = page.open === id;
  const traits = model.capabilities.filter((/** @type {string} */ it) =>
    /^(thinking|vision|code|embedding|reranking)$/.test(it),
  );
  const aliases = aliasesOf(model);
  const facts = joined(
    bytes(model.storage_size_megabytes * 2 ** 20),
    model.quantization,
    ...traits,
    ...imageTraits(model),
    id.split("/")[0],
    aliases.length > 0 && `also “${aliases.join("”, “")}”`,
  );
  const summary = [
    h("span.title", {}, h("b", {}, shortName(id)), h("span.muted.small", {}, facts)),
    h("span.row", {}, standing(id, cluster), fit(model, cluster)),
  ];
  return h(
    "li",
    { key: id },
    button(summary, () => open(isOpen ? "" : id), { class: "summary", "aria-expanded": isOpen }),
    isOpen && modelDetails(model, cluster),
  );
}

/**
 * @param {Json} model
 * @param {Cluster} cluster
 */
function fit(model, { instances }) {
  const ranks = instances.flatMap((it) => (it.model === model.id ? it.ranks : []));
  const nodes = new Set(ranks.map(({ node }) => node.id));
  // The estimate of a running model is for a second copy.
  if (nodes.size) return h("span.fit", {}, `On ${count(nodes.size, "node")}`);
  const estimate = estimateOf(model);
  if (!estimate) return null;
  if (estimate.error) return h("span.fit.muted", {}, "Does not fit");
  const speed = predictedSpeed(model.tasks, estimate);
  return h("span.fit", {}, joined(`Fits ${count(estimate.nodes, "node")}`, speed));
}

/**
 * @param {string} id
 * @param {Cluster} cluster
 */
function standing(id, { instances, downloads }) {
  const own = instances.filter(({ model }) => model === id);
  const instance = own.find(({ status }) => status.tone === "good") ?? own[0];
  if (instance) return badge(instance.status);
  const copies = downloads.filter((it) => it.model === id && hasFiles(it));
  const [running, failed, paused] = ["running", "failed", "paused"].map((kind) =>
    copies.find((it) => it.kind === kind),
  );
  const complete = copies.filter(({ kind }) => kind === "complete").length;
  const extent = complete < copies.length ? ` on ${count(complete, "node")}` : "";
  return [
    complete > 0 && h("span.tag", {}, `Downloaded${extent}`),
    running
      ? badge({ label: "Downloading", tone: "busy", fraction: progressOf(running) })
      : failed
        ? badge({ label: "Download failed", tone: "bad" })
        : paused && badge({ label: "Paused", tone: "still", fraction: progressOf(paused) }),
  ];
}
