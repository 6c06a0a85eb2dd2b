// A placed model: where its layers are, how far each node has come, and the way to stop it.

import { call } from "../api.js";
import { makesImages } from "../cluster.js";
import { h } from "../dom.js";
import { bytes, count, joined, moment, shortName } from "../format.js";
import { stopping } from "../removal.js";
import { action, badge, bar, destructive, nodeName, sentence, strip } from "../widgets.js";
import { chatButton } from "./chat.js";
import { imagesButton } from "./images.js";

/**
 * @param {import("../cluster.js").Instance} instance
 * @param {import("../cluster.js").Cluster} cluster
 */
export function instanceCard(instance, cluster) {
  const { id, model, kind, ranks, status, listing } = instance;
  const tasks = cluster.cards.get(model)?.tasks ?? [];
  const resume = async () => {
    for (const { node } of ranks.filter((rank) => rank.status.tone === "still"))
      await call("POST", "download/start", { targetNodeId: node.id, modelId: model });
  };
  const rows = ranks.map(({ node, part, status: own }) =>
    h(
      "li.gauge",
      { style: { "--fill": node.colour } },
      h(
        "div.row.apart",
        {},
        nodeName(node),
        h("span.row.muted.part", {}, part, ["busy", "still"].includes(own.tone) && badge(own)),
      ),
      own.fraction !== undefined && bar(`${own.label} on ${node.name}`, own.fraction),
    ),
  );
  return h(
    "article.card.stack.instance",
    { key: id },
    h(
      "div.row.apart",
      {},
      h("h3", { title: model }, shortName(model)),
      badge({ ...status, fraction: undefined }),
    ),
    status.detail &&
      h("p", { class: status.tone === "bad" ? "error" : "muted" }, sentence(status.detail)),
    ranks.length > 0 && strip(ranks),
    h("ul.stack", {}, rows),
    listing && facts(listing),
    h(
      "div.row.apart",
      {},
      h("span.muted", {}, kind),
      h(
        "div.row",
        {},
        status.tone === "good" && (makesImages(tasks) ? imagesButton(model) : chatButton(model)),
        status.tone === "still" && action("Resume", `resume ${id}`, resume, { class: "primary" }),
        destructive("Stop", `stop ${id}`, stopping(instance, cluster)),
      ),
    ),
  );
}

/** @param {import("../cluster/instances.js").Listing} listing */
function facts({ memory_bytes, context_length, on_demand, expires_at }) {
  const size = joined(
    memory_bytes && `Reserves ${bytes(memory_bytes)}`,
    context_length && `Context of ${count(context_length, "token")}`,
  );
  const until = expires_at ? `${moment(expires_at)} unless it is used` : "its memory is needed";
  const stay = on_demand
    ? `Loaded on demand, until ${until}`
    : "Placed, and stays until it is stopped";
  return h("div.muted.small", {}, h("p", {}, size), h("p", {}, stay));
}
