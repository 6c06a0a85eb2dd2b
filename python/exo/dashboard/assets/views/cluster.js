// The first page: warnings, the picture, the figures of every node, link and instance, and history.

import { h } from "../dom.js";
import { bytes, duration, figure, joined, linkSpeed, percent, shortName } from "../format.js";
import { store } from "../store.js";
import { bar, nodeName, sentence } from "../widgets.js";
import { historyView } from "./history.js";
import { instanceCard } from "./instance.js";
import { instanceLinks } from "./instance-links.js";
import { topology } from "./topology.js";
import { welcome } from "./welcome.js";

/** @typedef {import("../cluster.js").Cluster} Cluster */

/** @param {Cluster} cluster */
export function clusterView(cluster) {
  const { nodes, links, instances, warnings } = cluster;
  const alerts = warnings.map((text) => h("li.alert", { key: text }, h("p", {}, sentence(text))));
  const idle = h(
    "p.card.muted",
    {},
    "No model is running. ",
    h("a", { href: "#/models" }, "Choose one"),
    ".",
  );
  return h(
    "div.page",
    {},
    h("h1.unseen", {}, "Cluster"),
    welcome(cluster),
    alerts.length > 0 && h("ul.stack", { "aria-label": "Warnings" }, alerts),
    h(
      "div.overview",
      {},
      h("section.stack", {}, h("h2", {}, "Topology"), topology(cluster)),
      h(
        "section.stack",
        {},
        h("h2", {}, "Running"),
        instances.length ? instances.map((it) => instanceCard(it, cluster)) : idle,
      ),
    ),
    store.disaggregation && instanceLinks(cluster),
    h(
      "section.stack",
      {},
      h("h2", {}, "Nodes"),
      h(
        "div.nodes.filling",
        {},
        nodes.map((node) => nodeCard(node, cluster)),
      ),
    ),
    links.length > 0 && h("section.stack", {}, h("h2", {}, "Links"), linkTable(links)),
    historyView(cluster),
  );
}

/**
 * @param {string} label
 * @param {number} fraction
 * @param {string} text
 */
function gauge(label, fraction, text) {
  const line = h("div.row.apart", {}, h("span.muted", {}, label), h("span", {}, text));
  return h("div.gauge", {}, line, bar(label, fraction, "meter"));
}

/**
 * @param {import("../cluster.js").Machine} node
 * @param {Cluster} cluster
 */
function nodeCard(node, { instances }) {
  const { memory, load, watts, freeDisk, readSpeed } = node;
  const held = instances.flatMap(({ model, ranks }) =>
    ranks.filter((rank) => rank.node === node).map(({ part }) => `${shortName(model)}, ${part}`),
  );
  const backend = node.isWorker
    ? node.backend || "No MLX"
    : "Runs no models, and only answers clients";
  return h(
    "article.card.stack",
    { key: node.id, style: { "--fill": node.colour } },
    h(
      "div.row",
      {},
      h("h3", {}, nodeName(node)),
      node.roles.map((it) => h("span.tag", {}, it)),
    ),
    h("p.muted", {}, joined(backend, node.chip)),
    memory &&
      gauge(
        "Memory",
        memory.used / memory.total,
        `${bytes(memory.used)} of ${bytes(memory.total)}`,
      ),
    memory && gauge("Load", load, joined(percent(load), watts && `${figure(watts)} W`)),
    h(
      "p.muted.small",
      {},
      joined(
        readSpeed && `Reads weights at ${figure(readSpeed / 1e9)} GB/s`,
        freeDisk && `${bytes(freeDisk)} free on disk`,
      ),
    ),
    held.map((text) => h("p.small", {}, text)),
  );
}

/** @param {import("../cluster.js").Link[]} links */
function linkTable(links) {
  const headings = ["Between", "Over", "Speed", "Round trip"];
  const rows = links.map(({ ends, kind, bytesPerSecond, roundTripMs }) =>
    h(
      "tr",
      {},
      h("td", {}, h("div.row", {}, ends.map(nodeName))),
      h("td", {}, kind),
      h("td", {}, bytesPerSecond ? linkSpeed(bytesPerSecond) : "Not yet measured"),
      h("td", {}, roundTripMs ? duration(roundTripMs) : ""),
    ),
  );
  const head = h(
    "thead",
    {},
    h(
      "tr",
      {},
      headings.map((text) => h("th", {}, text)),
    ),
  );
  return h("div.card.flush", {}, h("table", {}, head, h("tbody", {}, rows)));
}
