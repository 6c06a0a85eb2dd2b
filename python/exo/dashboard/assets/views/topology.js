// The picture of the cluster. Only the lines are SVG, so that the text keeps its size on a phone.

import { h } from "../dom.js";
import { bytes, count, duration, linkSpeed, percent } from "../format.js";

/** With more nodes, the labels would cover each other. The cards and the table have it all. */
const MOST_WITH_LINK_LABELS = 4;
const MOST_WITH_DETAILS = 6;

/**
 * Positions around an ellipse, in percent.
 * @param {number} index
 * @param {number} total
 */
function position(index, total) {
  if (total === 1) return { x: 50, y: 42 };
  const angle =
    Math.PI * (total === 2 ? index - 1 : (2 * index + (total % 2 ? 0 : 1)) / total - 0.5);
  return {
    x: 50 + 33 * Math.cos(angle),
    y: (total === 2 ? 42 : total % 2 ? 52 : 50) + 30 * Math.sin(angle),
  };
}

/** @param {{ x: number, y: number }} point */
function at({ x, y }) {
  return { left: `${x}%`, top: `${y}%` };
}

/** @param {import("../cluster.js").Cluster} cluster */
export function topology({ nodes, links, instances }) {
  const place = (/** @type {typeof nodes[0]} */ node) =>
    position(nodes.indexOf(node), nodes.length);
  const wires = links.map((link) => {
    const [a, b] = link.ends.map(place);
    const carrying = instances.filter(({ ranks }) =>
      link.ends.every((end) => ranks.some((rank) => rank.node === end)),
    );
    const isBusy = carrying.some(({ status }) => status.label === "Generating");
    const look = isBusy ? "used busy" : carrying.length ? "used" : "";
    // The diagonals of four nodes share a middle.
    const along =
      nodes.length === 4 && Math.abs(a.x - b.x) > 1 && Math.abs(a.y - b.y) > 1 ? 0.33 : 0.5;
    const label = h(
      "div.wire-label",
      { style: at({ x: a.x + (b.x - a.x) * along, y: a.y + (b.y - a.y) * along }) },
      h("b", {}, link.bytesPerSecond ? linkSpeed(link.bytesPerSecond) : link.kind),
      link.roundTripMs > 0 && h("span", {}, duration(link.roundTripMs)),
    );
    return {
      label,
      line: h("line", { class: look, x1: `${a.x}%`, y1: `${a.y}%`, x2: `${b.x}%`, y2: `${b.y}%` }),
    };
  });
  const dials = nodes.map((node) => {
    const used = node.memory ? node.memory.used / node.memory.total : 0;
    const [rank, ...others] = instances.flatMap(({ ranks }) =>
      ranks.filter((it) => it.node === node),
    );
    const holding = others.length ? count(others.length + 1, "model") : rank?.part;
    const idle = node.isWorker ? node.backend : "Runs no models";
    return h(
      "div.spot",
      {
        key: node.id,
        // Its name goes above it, away from the links.
        class: [place(node).y < 35 && "upper", !node.isWorker && "bystander"]
          .filter(Boolean)
          .join(" "),
        style: { ...at(place(node)), "--node": node.colour, "--used": percent(used) },
      },
      h(
        "div.dial",
        { title: node.memory && `${percent(used)} of memory in use` },
        node.isWorker ? node.memory && bytes(node.memory.total) : "API",
      ),
      h("bdi", {}, node.name),
      nodes.length <= MOST_WITH_DETAILS && h("span", {}, holding ?? idle),
    );
  });
  const description = `${count(nodes.length, "node")} and ${count(links.length, "link")}`;
  const size = nodes.length > MOST_WITH_DETAILS ? "crowded" : nodes.length > 2 ? "tall" : "";
  return h(
    "figure.card.flush",
    {},
    h(
      "div.topology",
      { class: size, role: "img", "aria-label": description },
      h(
        "svg",
        {},
        wires.map(({ line }) => line),
      ),
      h("div", {}, nodes.length <= MOST_WITH_LINK_LABELS && wires.map(({ label }) => label)),
      h("div", {}, dials),
    ),
    nodes.length === 1 &&
      h("figcaption", {}, "Start exo on another machine on this network, and it appears here."),
  );
}
