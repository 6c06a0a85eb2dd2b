// One request's spans, a lane for each rank and each link, and which of them took the most time.

import { h } from "../dom.js";
import { duration, percent } from "../format.js";

/** @typedef {import("../store.js").Json} Json */
/** @typedef {{ thread: number, name: string, work: number, picture: import("../dom.js").View }} Lane */

const CATEGORIES = ["queueing", "prefill", "decode", "transfer", "compute", "comms", "waiting"];
/** Time in the other categories is spent on something else's account. */
const WORK = ["prefill", "decode", "transfer", "compute", "comms"];
const TICKS = [0, 0.25, 0.5, 0.75, 1];

/**
 * The pictures are made once, since a trace has thousands of spans and never changes.
 * @param {Json[]} events In Chrome's format.
 */
export function readTimeline(events) {
  const spans = events.filter(({ ph }) => ph === "X");
  const start = spans.reduce((least, { ts }) => Math.min(least, ts), Infinity);
  const length = spans.reduce((most, { ts, dur }) => Math.max(most, ts + dur - start), 1);
  const lanes = events
    .filter(({ name, ph }) => ph === "M" && name === "thread_name")
    .map(({ tid, args }) => {
      const own = spans.filter((span) => span.tid === tid);
      const boxes = own.map(({ name, cat, ts, dur }) => {
        const box = {
          x: `${((ts - start) / length) * 100}%`,
          width: `${(dur / length) * 100}%`,
          height: "100%",
        };
        return h(
          "rect",
          { ...box, class: CATEGORIES.includes(cat) && cat },
          h("title", {}, `${name}: ${duration(dur / 1000)}`),
        );
      });
      const work = own.reduce((sum, { cat, dur }) => sum + (WORK.includes(cat) ? dur : 0), 0);
      return {
        thread: tid,
        name: String(args.name),
        work,
        picture: h("svg", { "aria-hidden": true }, boxes),
      };
    });
  const categories = CATEGORIES.filter((it) => spans.some(({ cat }) => cat === it));
  return { lanes, length, categories };
}

/**
 * @param {string} model
 * @param {{ lanes: Lane[], length: number, categories: string[] }} trace
 * @param {string[]} nodes The name of each rank's node. A rank's thread has its number.
 */
export function timeline(model, { lanes, length, categories }, nodes) {
  const nameOf = (/** @type {Lane} */ { thread, name }) =>
    nodes[thread] ? `Rank ${thread}: ${nodes[thread]}` : name;
  const [slowest] = lanes.toSorted((a, b) => b.work - a.work);
  const share = (/** @type {Lane} */ lane) =>
    `${duration(lane.work / 1000)}, ${percent(lane.work / length)}`;
  const rows = lanes.map((lane) =>
    h(
      "li.gauge",
      {},
      h(
        "div.row.apart",
        {},
        h(
          "span.row",
          {},
          h("bdi", {}, nameOf(lane)),
          lane === slowest && lanes.length > 1 && h("span.badge.bad", {}, "Takes longest"),
        ),
        h("span.muted", {}, `busy ${share(lane)}`),
      ),
      lane.picture,
    ),
  );
  return h(
    "section.card.stack.timeline",
    {},
    h(
      "div.row.apart",
      {},
      h("h2", {}, `${model}, ${duration(length / 1000)}`),
      h(
        "div.row.small",
        {},
        categories.map((it) => h("span.legend", { class: it }, it)),
      ),
    ),
    h("ul.stack", { "aria-label": "Ranks and links" }, rows),
    h(
      "div.row.apart.muted.small",
      {},
      TICKS.map((at) => h("span", {}, at ? duration((at * length) / 1000) : "0")),
    ),
  );
}
