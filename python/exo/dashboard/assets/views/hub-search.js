// What a search of the Hub found, and the way to add it to the catalogue.

import { HUB_WAIT, call, route } from "../api.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { Remote } from "../remote.js";
import { store } from "../store.js";
import { action, button, sentence } from "../widgets.js";

/** The node would try a silent Hub for longer than anyone waits for a search. */
const SEARCH_WAIT = { ms: 20_000, party: "The Hub" };

/** @type {Remote<import("../store.js").Json[]>} */
const found = new Remote();

/**
 * @param {{ query: string }} search Another object is another search.
 * @param {(id: string) => void} show Opens a model of the catalogue.
 */
export function hubResults(search, show) {
  const { query } = search;
  const { value: results, error } = found.follow(search, (signal) =>
    call("GET", route`models/search?query=${query}`, undefined, { ...SEARCH_WAIT, signal }),
  );
  const add = async (/** @type {string} */ id) =>
    show((await call("POST", "models/add", { model_id: id }, HUB_WAIT)).id);
  // A full id can be added even where the search is not served.
  const offered =
    results?.length || !/^[\w.-]+\/[\w.-]+$/.test(query) ? (results ?? []) : [{ id: query }];
  const rows = offered.map(({ id, downloads }) =>
    h(
      "li.summary",
      { key: id },
      h(
        "span.title",
        {},
        h("b", {}, id),
        downloads > 0 && h("span.muted.small", {}, count(downloads, "download")),
      ),
      store.models?.some((model) => model.id === id)
        ? button("Show", () => show(id), { "aria-label": `Show ${id}` })
        : action("Add", `add ${id}`, () => add(id), { "aria-label": `Add ${id}` }),
    ),
  );
  const none = results ? "Nothing on the Hub matches." : "Searching…";
  return h(
    "section.stack",
    {},
    h("h2", {}, "On the Hub"),
    error && h("p.alert", {}, h("span", {}, sentence(error))),
    rows.length
      ? h("ul.card.flush.list", { "aria-label": "On the Hub" }, rows)
      : !error && h("p.muted", {}, none),
  );
}
