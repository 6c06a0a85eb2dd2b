// The list of conversations, with search, import and export.

import { bringIntoBranch, deleteConversation, goTo } from "../../chat/actions.js";
import { conversations } from "../../chat/history.js";
import { NEW } from "../../chat/records.js";
import { searchQuery, searchResults, setSearchQuery } from "../../chat/search.js";
import { exportFile, importFile } from "../../chat/transfer.js";
import { h } from "../../dom.js";
import { count } from "../../format.js";
import { ask, notify, redraw } from "../../store.js";
import { button } from "../../widgets.js";
import { pickFiles } from "../composer.js";
import { iconButton } from "./icons.js";
import { reveal } from "./scroll.js";

/** @typedef {{ header: import("../../chat/records.js").Header } & import("../../chat/search.js").Match} Row */

/** Each reaches back to the start of the day that many days ago. */
const PERIODS = { Today: 0, Yesterday: 1, "Last 7 days": 7, "Last 30 days": 30 };

let imported = "";

/** @param {import("../../chat/records.js").Header[]} all */
function byPeriod(all) {
  const starts = Object.entries(PERIODS).map(([name, days]) => {
    const now = new Date();
    return {
      name,
      time: new Date(now.getFullYear(), now.getMonth(), now.getDate() - days).getTime(),
    };
  });
  /** @type {Map<string, Row[]>} */
  const groups = new Map();
  for (const header of all) {
    const name = starts.find(({ time }) => header.updated >= time)?.name ?? "Older";
    if (!groups.get(name)?.push({ header })) groups.set(name, [{ header }]);
  }
  return [...groups];
}

/** @returns {[string, Row[]][]} */
function bySearch() {
  const { found, isComplete } = searchResults();
  return [[isComplete ? count(found.length, "conversation") : "Searching…", found]];
}

/**
 * @param {Row} row
 * @param {string} currentId
 * @param {() => void} leave
 */
function rowView({ header, message, excerpt }, currentId, leave) {
  const { id } = header;
  const title = header.title || "Untitled";
  const onclick = () => {
    if (message) {
      bringIntoBranch(id, message);
      reveal(message);
    }
    leave();
  };
  const remove = async () => {
    if (!(await ask(`Delete the conversation “${title}”?`, "Delete"))) return;
    deleteConversation(id);
    if (id === currentId) goTo(NEW);
  };
  return h(
    "li",
    { key: id },
    h(
      "a",
      { href: `#/chat/${id}`, onclick, "aria-current": id === currentId },
      h("span", { dir: "auto" }, title),
      excerpt &&
        h("span.muted.small", { dir: "auto" }, excerpt[0], h("mark", {}, excerpt[1]), excerpt[2]),
    ),
    iconButton("delete", "Delete", remove, { "aria-label": `Delete ${title}` }),
  );
}

/** @param {File[]} files */
async function importFiles(files) {
  imported = "";
  let [added, known] = [0, 0];
  for (const file of files) {
    const counts = await importFile(file).catch(notify);
    if (!counts) continue;
    [added, known] = [added + counts.added, known + counts.known];
    imported = `Imported ${count(added, "conversation")}${known ? `; ${known} already here` : ""}.`;
  }
  redraw();
}

/**
 * @param {string} label
 * @param {() => import("../../chat/records.js").Header[]} chosen
 */
export function exportButtons(label, chosen) {
  const save = (/** @type {"md" | "json"} */ kind) => () =>
    exportFile(chosen(), kind).catch(notify);
  return h(
    "div.row.exports",
    { role: "group", "aria-label": label },
    h("span.muted.small", {}, label),
    button("Markdown", save("md"), { class: "quiet" }),
    button("JSON", save("json"), { class: "quiet" }),
  );
}

/**
 * @param {string} currentId
 * @param {() => void} leave Called when a conversation is chosen.
 */
export function conversationList(currentId, leave) {
  const all = conversations();
  const groups = (searchQuery().trim() ? bySearch() : byPeriod(all)).map(([name, rows]) =>
    h(
      "section",
      { key: searchQuery().trim() ? "found" : name },
      h("h2.muted.small", {}, name),
      h(
        "ul",
        {},
        rows.map((row) => rowView(row, currentId, leave)),
      ),
    ),
  );
  const search = {
    type: "search",
    "aria-label": "Search conversations",
    placeholder: "Search",
    value: searchQuery(),
    oninput: (/** @type {any} */ { target }) => setSearchQuery(target.value),
  };
  return h(
    "nav.history",
    { "aria-label": "Conversations" },
    h("a.button", { href: "#/chat", onclick: leave }, "New chat"),
    h("input", search),
    h("div.periods", {}, groups),
    h(
      "footer",
      {},
      h("p.small", { role: "status" }, imported),
      all.length > 0 && exportButtons("Export all", conversations),
      h(
        "div.row.exports",
        {},
        h("span.muted.small", {}, "Kept in this browser only"),
        button("Import", () => pickFiles(".json,application/json", importFiles), {
          class: "quiet",
        }),
      ),
    ),
  );
}
