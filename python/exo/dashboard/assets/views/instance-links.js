// Which instances read prompts for which others.

import { call, route } from "../api.js";
import { h } from "../dom.js";
import { shortName } from "../format.js";
import { action, nodeName, select } from "../widgets.js";
import { canChat } from "./chat.js";

/** @typedef {import("../cluster.js").Cluster} Cluster */
/** @typedef {import("../cluster.js").Instance} Instance */

const chosen = { prefill: "", decode: "" };

/** @param {Cluster} cluster */
export function instanceLinks({ instances, instanceLinks }) {
  const find = (/** @type {string} */ id) => instances.find((instance) => instance.id === id);
  const side = (/** @type {string} */ verb, /** @type {string[]} */ ids) => {
    const ranks = ids.flatMap((id) => find(id)?.ranks ?? []);
    return h(
      "span.row",
      {},
      h("span.muted", {}, verb),
      ranks.length ? ranks.map(({ node }) => nodeName(node)) : "no node yet",
    );
  };
  const rows = instanceLinks.map(({ linkId, prefillInstances, decodeInstances }) =>
    h(
      "li.card.row.apart",
      { key: linkId },
      h("b", {}, shortName(find(decodeInstances[0])?.model ?? "")),
      side("prefills on", prefillInstances),
      side("decodes on", decodeInstances),
      action("Unlink", `unlink ${linkId}`, () =>
        call("DELETE", route`v1/instance-links/${linkId}`),
      ),
    ),
  );
  return h(
    "section.stack",
    {},
    h("h2", {}, "Prefill and decode"),
    h("ul.stack", { "aria-label": "Instance links" }, rows),
    newLink(instances, instanceLinks),
  );
}

/**
 * @param {Instance[]} instances
 * @param {Cluster["instanceLinks"]} links
 */
function newLink(instances, links) {
  const prefills = (/** @type {Instance} */ { id }) =>
    links.some((it) => it.prefillInstances.includes(id));
  const decodes = (/** @type {Instance} */ { id }) =>
    links.some((it) => it.decodeInstances.includes(id));
  const areLinked = (/** @type {Instance} */ from, /** @type {Instance} */ to) =>
    links.some((it) => it.prefillInstances.includes(from.id) && it.decodeInstances.includes(to.id));
  const partners = (/** @type {Instance} */ from) =>
    instances.filter(
      (to) => to !== from && to.model === from.model && !prefills(to) && !areLinked(from, to),
    );
  const sources = instances.filter(
    (it) => canChat(it.model) && !decodes(it) && partners(it).length,
  );
  const from = sources.find(({ id }) => id === chosen.prefill) ?? sources[0];
  if (!from) {
    const hint =
      "Launch a model twice, and one instance can read long prompts while the other keeps writing.";
    return !links.length && h("p.card.muted", {}, hint);
  }
  const to = partners(from).find(({ id }) => id === chosen.decode) ?? partners(from)[0];
  const choice = (
    /** @type {string} */ label,
    /** @type {Instance[]} */ among,
    /** @type {Instance} */ current,
    /** @type {"prefill" | "decode"} */ side,
  ) => {
    const names = new Map(
      among.map(({ id, model, ranks }) => [
        id,
        `${ranks.map(({ node }) => node.name).join(", ")}: ${shortName(model)} (${id.slice(0, 4)})`,
      ]),
    );
    const list = select(
      label,
      [...names.keys()],
      current.id,
      (id) => (chosen[side] = id),
      (id) => names.get(id) ?? id,
    );
    return h("label.row", {}, label, list);
  };
  const body = { prefill_instances: [from.id], decode_instances: [to.id] };
  return h(
    "div.card.row.apart",
    {},
    choice("Prefill on", sources, from, "prefill"),
    choice("Decode on", partners(from), to, "decode"),
    action("Link", "link", () => call("POST", "v1/instance-links", body), { class: "primary" }),
  );
}
