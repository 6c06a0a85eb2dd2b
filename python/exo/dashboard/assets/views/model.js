// One model's details: its instances, the ways to place it, and its files on each node.

import { call, route } from "../api.js";
import { readLayout } from "../cluster.js";
import { h } from "../dom.js";
import { bytes, count, duration, joined, predictedSpeed, shortName } from "../format.js";
import { act } from "../live.js";
import { ask, messageOf, redraw, store } from "../store.js";
import { action, bar, button, nodeName, sentence, strip } from "../widgets.js";
import { instanceCard } from "./instance.js";

/** @typedef {import("../store.js").Json} Json */
/** @typedef {import("../cluster.js").Cluster} Cluster */

/** @type {{ model: string, basis?: string, list?: Json[], error?: string }} */
let previews = { model: "" };

/** The nodes that every placement must use. @type {Set<string>} */
const required = new Set();

/**
 * @param {string} model
 * @param {string} [basis] What the cluster was like; unset means as it is when they arrive.
 */
export async function loadPreviews(model, basis) {
  const list = basis === undefined ? undefined : previews.list;
  /** @type {typeof previews} */
  const asked = (previews = { model, basis, list });
  try {
    const query = new URLSearchParams([
      ["model_id", model],
      ...[...required].map((id) => ["node_ids", id]),
    ]);
    asked.list = (await call("GET", `instance/previews?${query}`)).previews;
  } catch (error) {
    asked.error = messageOf(error);
  }
  redraw();
}

/**
 * @param {Json} model
 * @param {Cluster} cluster
 */
export function modelDetails(model, cluster) {
  const { nodes, links, instances } = cluster;
  const workers = nodes.filter((node) => node.isWorker);
  required.forEach((id) => workers.some((node) => node.id === id) || required.delete(id));
  // Placement prefers the nodes that have the files.
  const held = cluster.downloads.filter((it) => it.model === model.id).map(({ kind }) => kind);
  const basis = [
    [...nodes, ...instances].map(({ id }) => id),
    links.length,
    held,
    ...required,
  ].join();
  const choices = workers.map((node) => {
    const onchange = () => {
      if (!required.delete(node.id)) required.add(node.id);
      redraw();
    };
    return h(
      "label.row",
      {},
      h("input", { type: "checkbox", checked: required.has(node.id), onchange }),
      nodeName(node),
    );
  });
  const chooser =
    workers.length > 1 && h("div.row.small", {}, h("span.muted", {}, "Must use"), choices);
  previews.basis ??= basis;
  if (previews.basis !== basis) loadPreviews(model.id, basis);
  const forget = () => call("DELETE", route`models/custom/${model.id}`);
  return h(
    "div.details",
    {},
    h("div.nodes", {}, instances.filter((it) => it.model === model.id).map(instanceCard)),
    h(
      "section.stack",
      {},
      h("div.row.apart", {}, h("h3", {}, "Placements"), chooser),
      placements(model, cluster),
    ),
    h(
      "section.stack",
      {},
      h("h3", {}, "Files"),
      h(
        "ul.stack",
        {},
        workers.map((node) => files(model.id, node, cluster)),
      ),
    ),
    model.is_custom &&
      h("div", {}, action("Remove from the catalogue", `forget ${model.id}`, forget)),
  );
}

/**
 * @param {Json} model
 * @param {Cluster} cluster
 */
function placements(model, cluster) {
  if (previews.error) return h("p.error", {}, sentence(previews.error));
  if (!previews.list) return h("p.muted", {}, "Working out the placements…");
  const isPlain = (/** @type {Json} */ it) =>
    it.sharding === "Pipeline" && it.instance_meta === "MlxRing";
  // On one node, the kinds of split and of transport are all the same thing.
  const possible = previews.list
    .filter((it) => it.instance && (isPlain(it) || Object.keys(it.memory_delta_by_node).length > 1))
    .sort(
      (a, b) =>
        b.tokens_per_second - a.tokens_per_second || a.seconds_per_image - b.seconds_per_image,
    );
  const refused = previews.list.filter((it) => it.error);
  if (!possible.length) {
    return h("p.alert", {}, h("span", {}, sentence(refused[0]?.error ?? "No node runs models.")));
  }
  const reasons = refused.map(({ sharding, instance_meta, error }) => {
    const kind = `${sharding}${instance_meta === "MlxJaccl" ? " over RDMA" : ""}: `;
    return h("li", {}, h("b", {}, kind), sentence(error));
  });
  return [
    h(
      "ul.nodes",
      {},
      possible.map((it, index) => placement(it, index === 0, model, cluster)),
    ),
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
 * @param {boolean} isFastest
 * @param {Json} model
 * @param {Cluster} cluster
 */
function placement(preview, isFastest, model, { nodes, downloads }) {
  const { kind, ranks } = readLayout(preview.instance, nodes);
  const has = (/** @type {typeof nodes[0]} */ node) =>
    downloads.some((it) => it.node === node && it.model === model.id && it.kind === "complete");
  const size = bytes(model.storage_size_megabytes * 2 ** 20);
  const label = ranks.every(({ node }) => has(node)) ? "Launch" : `Download ${size} and launch`;
  const launch = () => call("POST", "instance", { instance: preview.instance });
  const rows = ranks.map(({ node, part }) =>
    h(
      "li.row.apart",
      {},
      nodeName(node),
      h("span.muted", {}, joined(part, bytes(preview.memory_delta_by_node[node.id]))),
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
    action(label, `launch ${model.id}`, launch, { class: isFastest && "primary" }),
  );
}

/** @param {import("../cluster.js").Download | undefined} download */
function describe(download) {
  if (!download || (download.kind === "paused" && !download.done)) return "Not downloaded";
  const { kind, done, total, speed, etaMs, error, readOnly } = download;
  const part = `${bytes(done)} of ${bytes(total)}`;
  if (kind === "failed") return h("span.error", {}, sentence(error));
  if (kind === "complete") return joined(bytes(total), readOnly && "in a read-only folder");
  if (kind === "paused") return `Paused at ${part}`;
  return joined(part, speed && `${bytes(speed)}/s`, etaMs && `${duration(etaMs)} left`);
}

/**
 * @param {string} modelId
 * @param {import("../cluster.js").Machine} node
 * @param {Cluster} cluster
 */
function files(modelId, node, { downloads }) {
  const download = downloads.find((it) => it.node === node && it.model === modelId);
  const { kind = "paused", done = 0, total = 0, readOnly = false } = download ?? {};
  const target = { targetNodeId: node.id, modelId };
  const removal = `Delete ${modelId} ${node.id}`;
  const remove = async () => {
    if (await ask(`Delete the files of ${shortName(modelId)} from ${node.name}?`, "Delete")) {
      const work = () => call("DELETE", route`download/${node.id}/${modelId}`);
      await act(removal, work);
    }
  };
  const control = (/** @type {string} */ label, /** @type {() => Promise<unknown>} */ work) =>
    action(label, `${label} ${modelId} ${node.id}`, work, {
      "aria-label": `${label} on ${node.name}`,
    });
  const start = () => call("POST", "download/start", target);
  return h(
    "li.gauge",
    { key: node.id, style: { "--fill": node.colour } },
    h(
      "div.row.apart",
      {},
      h("span.row", {}, nodeName(node), h("span.muted", {}, describe(download))),
      h(
        "div.row",
        {},
        kind === "running"
          ? control("Pause", () => call("POST", "download/cancel", target))
          : kind !== "complete" &&
              control(kind === "failed" ? "Retry" : done ? "Resume" : "Download", start),
        (kind !== "paused" || done > 0) &&
          !readOnly &&
          button("Delete", remove, {
            "aria-label": `Delete on ${node.name}`,
            "aria-busy": store.busy.has(removal),
          }),
      ),
    ),
    kind === "running" && bar(`Downloading on ${node.name}`, done / (total || 1)),
  );
}
