// What has happened to the cluster, and the notice that a node is lost.

import { h } from "../dom.js";
import { count, moment } from "../format.js";
import { setSetting, setting } from "../settings.js";
import { button, sentence } from "../widgets.js";

/** @typedef {import("../cluster.js").Cluster} Cluster */
/** @typedef {import("../cluster.js").Happening} Happening */

const LATEST = 6;
/** The time of the last loss that the user has dismissed. */
const SEEN_SETTING = "seenLoss";

let showsAll = false;

/** A node's name, which begins these messages, keeps its case. @param {Happening} entry */
function words({ kind, message }) {
  return kind.startsWith("node_") ? message : sentence(message);
}

/** @param {Happening} entry */
function time({ time }) {
  return h("time.muted.small", { datetime: time }, moment(time));
}

/** @param {Cluster} cluster */
export function historyView({ history }) {
  if (!history.length) return null;
  const rows = history
    .slice(showsAll ? 0 : -LATEST)
    .reverse()
    .map((it) =>
      h("li", { key: it.time + it.message, class: it.level }, time(it), h("span", {}, words(it))),
    );
  const toggle = button(
    showsAll ? "Show the latest" : `Show all ${count(history.length, "event")}`,
    () => (showsAll = !showsAll),
    { class: "quiet" },
  );
  return h(
    "section.stack",
    {},
    h("div.row.apart", {}, h("h2", {}, "History"), history.length > LATEST && toggle),
    h("ul.card.flush.list.happenings", { "aria-label": "History" }, rows),
  );
}

/**
 * The nodes that went without being shut down, and are not back. An entry has no id, so the node
 * is known by the name that begins it.
 * @param {Cluster} cluster
 */
function unseenLosses({ history, nodes }) {
  const seen = history.findLastIndex((it) => it.time === setting(SEEN_SETTING));
  const exits = history.slice(seen + 1).filter(({ kind }) => kind === "node_left");
  const lastExits = new Map(exits.map((it) => [it.message.split(" has left")[0], it]));
  nodes.forEach(({ name }) => lastExits.delete(name));
  return exits.filter((it) => it.level === "warning" && [...lastExits.values()].includes(it));
}

/** @param {Cluster} cluster */
export function lossNotice(cluster) {
  const losses = unseenLosses(cluster);
  if (!losses.length) return null;
  const dismiss = () => setSetting(SEEN_SETTING, losses[losses.length - 1].time);
  const lines = losses.map((it) => h("p", {}, words(it), ". ", time(it)));
  return h(
    "div.alert",
    { key: lossNotice },
    h("div", {}, lines),
    button("Dismiss", dismiss, { class: "quiet" }),
  );
}
