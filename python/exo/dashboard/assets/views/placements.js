// The ways to place the model that is open, each with its button to launch.

import { HUB_WAIT, call } from "../api.js";
import { makesImages, readLayout } from "../cluster.js";
import { h } from "../dom.js";
import { bytes, count, joined, predictedSpeed } from "../format.js";
import { Remote } from "../remote.js";
import { redraw } from "../store.js";
import { action, nodeName, select, sentence, strip } from "../widgets.js";

/** @typedef {import("../store.js").Json} Json */
/** @typedef {import("../cluster.js").Cluster} Cluster */

/** Memory may come free with no other sign. */
const REFUSAL_LIFE_MS = 10_000;
const CONTEXTS = Array.from({ length: 11 }, (_, power) => 1024 << power);

/** @type {Remote<{ query: string, possible: Json[], refused: Json[] }>} */
const previews = new Remote();

/** `nodes` are those that every placement must use. An empty `context` is the model's default. */
const chosen = { nodes: new Set(), context: "" };

/** Called when another model opens, which starts with no choices made. */
export function forgetPlacements() {
  previews.forget();
  chosen.nodes.clear();
  chosen.context = "";
}

/** @param {string} model */
function queryFor(model) {
  const nodes = [...chosen.nodes].map((id) => ["node_ids", id]);
  const context = chosen.context ? [["context_length", chosen.context]] : [];
  return String(new URLSearchParams([["model_id", model], ...nodes, ...context]));
}

/**
 * @param {string} query
 * @param {AbortSignal} signal
 */
async function load(query, signal) {
  /** @type {{ previews: Json[] }} */
  const { previews } = await call("GET", `instance/previews?${query}`, undefined, {
    ...HUB_WAIT,
    signal,
  });
  const isPlain = (/** @type {Json} */ it) =>
    it.sharding === "Pipeline" && it.instance_meta === "MlxRing";
  // On one node, the kinds of split and of transport are all the same thing.
  const possible = previews
    .filter((it) => it.instance && (isPlain(it) || nodeCount(it) > 1))
    .sort(
      (a, b) =>
        b.tokens_per_second - a.tokens_per_second || a.seconds_per_image - b.seconds_per_image,
    );
  return { query, possible, refused: previews.filter((it) => it.error) };
}

/** @param {Json} preview */
function nodeCount(preview) {
  return Object.keys(preview.memory_delta_by_node).length;
}

/**
 * The open model's estimate, unless its placements, which are newer and better informed, disagree.
 * @param {Json} model
 * @returns {Json | undefined}
 */
export function correctedEstimate({ id, estimate }) {
  if (!previews.value || previews.value.query !== queryFor(id)) return estimate;
  const { possible, refused } = previews.value;
  const [smallest] = possible.toSorted((a, b) => nodeCount(a) - nodeCount(b));
  if (smallest) return estimate?.error ? { ...smallest, nodes: nodeCount(smallest) } : estimate;
  return chosen.nodes.size || chosen.context
    ? estimate
    : { error: refused[0]?.error ?? "No node runs models." };
}

/**
 * @param {Json} model
 * @param {Cluster} cluster
 */
export function placements(model, cluster) {
  const { nodes, links, instances, downloads } = cluster;
  const workers = nodes.filter((node) => node.isWorker);
  chosen.nodes.forEach((id) => workers.some((node) => node.id === id) || chosen.nodes.delete(id));
  const query = queryFor(model.id);
  // Placement prefers the nodes that have the files.
  const held = downloads.filter((it) => it.model === model.id).map(({ kind }) => kind);
  const basis = [
    query,
    model.context_length,
    [...workers, ...instances].map(({ id }) => id),
    links.length,
    held,
  ].join();
  previews.follow(model.id, (signal) => load(query, signal), {
    basis,
    lifeMs: ({ possible }) => (possible.length ? Infinity : REFUSAL_LIFE_MS),
  });
  const isRunning = instances.some((it) => it.model === model.id && it.ranks.length);
  return h(
    "section.stack",
    {},
    h("h3", {}, isRunning ? "Launch another copy" : "Launch"),
    h(
      "div.row.choices",
      {},
      !makesImages(model.tasks) && contextChooser(model),
      workers.length > 1 && nodeChooser(workers),
    ),
    results(model, cluster, isRunning),
  );
}

/** @param {Json} model Its `context_length` is 0 if the card has none. */
function contextChooser({ context_length: usual, max_context_length: longest = usual }) {
  const lengths = longest ? [...CONTEXTS.filter((it) => it < longest), longest] : CONTEXTS;
  const name = (/** @type {string} */ choice) =>
    choice ? count(Number(choice), "token") : joined("Default", usual && count(usual, "token"));
  const choose = (/** @type {string} */ choice) => (chosen.context = choice);
  const list = select("Context", ["", ...lengths.map(String)], chosen.context, choose, name);
  return h("label.row.small", {}, h("span.muted", {}, "Context"), list);
}

/** @param {import("../cluster.js").Machine[]} workers */
function nodeChooser(workers) {
  const boxes = workers.map((node) => {
    const onchange = () => {
      if (!chosen.nodes.delete(node.id)) chosen.nodes.add(node.id);
      redraw();
    };
    const box = h("input", { type: "checkbox", checked: chosen.nodes.has(node.id), onchange });
    return h("label.row", { key: node.id }, box, nodeName(node));
  });
  return h("div.row.small.must-use", {}, h("span.muted", {}, "Must use"), boxes);
}

/**
 * @param {Json} model
 * @param {Cluster} cluster
 * @param {boolean} isRunning
 */
function results(model, cluster, isRunning) {
  if (previews.error) return h("p.error", {}, sentence(previews.error));
  if (!previews.value) return h("p.muted", {}, "Working out the placements…");
  const { query, possible, refused } = previews.value;
  if (!possible.length) {
    const reason = sentence(refused[0]?.error ?? "No node runs models.");
    return isRunning
      ? h("details", {}, h("summary", {}, "There is no room for another"), h("p.muted", {}, reason))
      : h("p.alert", {}, h("span", {}, reason));
  }
  const reasons = refused.map(({ sharding, instance_meta, error }) => {
    const kind = `${sharding}${instance_meta === "MlxJaccl" ? " over RDMA" : ""}: `;
    return h("li", {}, h("b", {}, kind), sentence(error));
  });
  // Until the new ones come, these would launch something other than what is chosen.
  const disabled = query !== queryFor(model.id);
  const cards = possible.map((it, index) =>
    placement(it, model, cluster, { disabled, class: index === 0 && !isRunning && "primary" }),
  );
  return [
    h("ul.nodes", {}, cards),
    reasons.length > 0 &&
      h(
        "details.small",
        {},
        h("summary", {}, "Why there are no others"),
        h("ul.stack.muted", {}, reasons),
      ),
  ];
}

/**
 * @param {Json} preview
 * @param {Json} model
 * @param {Cluster} cluster
 * @param {import("../dom.js").Props} buttonProps
 */
function placement(preview, model, { nodes, downloads }, buttonProps) {
  const { kind, ranks } = readLayout(preview.instance, nodes);
  const has = (/** @type {typeof nodes[0]} */ node) =>
    downloads.some((it) => it.node === node && it.model === model.id && it.kind === "complete");
  const size = bytes(model.storage_size_megabytes * 2 ** 20);
  const label = ranks.every(({ node }) => has(node)) ? "Launch" : `Download ${size} and launch`;
  const launch = () => call("POST", "instance", { instance: preview.instance }, HUB_WAIT);
  const rows = ranks.map(({ node, part }) =>
    h(
      "li.row.apart",
      {},
      nodeName(node),
      h("span.muted.part", {}, joined(part, bytes(preview.memory_delta_by_node[node.id]))),
    ),
  );
  const speed = predictedSpeed(model.tasks, preview);
  return h(
    "li.card.stack.placement",
    { key: kind + ranks.length },
    h("div.row.apart", {}, h("h4", {}, kind), h("b", {}, speed)),
    strip(ranks),
    h("ul.stack.small", {}, rows),
    preview.context_tokens !== null &&
      h("p.muted.small", {}, `Room for a context of ${count(preview.context_tokens, "token")}`),
    action(label, `launch ${model.id}`, launch, buttonProps),
  );
}
