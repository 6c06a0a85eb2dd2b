// One model's details: its instances, the ways to place it, its files on each node, and its settings.

import { h } from "../dom.js";
import { instanceCard } from "./instance.js";
import { modelFiles } from "./model-files.js";
import { modelSettings } from "./model-settings.js";
import { placements } from "./placements.js";

/**
 * @param {import("../store.js").Json} model
 * @param {import("../cluster.js").Cluster} cluster
 */
export function modelDetails(model, cluster) {
  const instances = cluster.instances.filter((it) => it.model === model.id);
  return h(
    "div.details",
    {},
    h(
      "div.nodes",
      {},
      instances.map((it) => instanceCard(it, cluster)),
    ),
    placements(model, cluster),
    modelFiles(model, cluster),
    modelSettings(model, cluster),
  );
}
