// Talking to a model.

import { attach, goTo, update } from "../chat/actions.js";
import { isPicture } from "../chat/attachments.js";
import {
  body,
  exists,
  header,
  isReady,
  retryStorage,
  storageFault,
  unsavedConversations,
} from "../chat/history.js";
import { canChat, canToggleThinking, chatModels, resolved, takesPictures } from "../chat/models.js";
import { NEW } from "../chat/records.js";
import { exportFile } from "../chat/transfer.js";
import { Tree } from "../chat/tree.js";
import { isAnswering, stopReplies } from "../chat/underway.js";
import { h } from "../dom.js";
import { shortName } from "../format.js";
import { setSetting, setting } from "../settings.js";
import { notify, redraw, store } from "../store.js";
import { badge, button, select, sentence } from "../widgets.js";
import { startEditing } from "./chat/editor.js";
import { iconButton } from "./chat/icons.js";
import { conversationList } from "./chat/list.js";
import { hasSettings, settingsPanel } from "./chat/settings.js";
import { transcript } from "./chat/transcript.js";
import { composer, focusComposer, takesFiles } from "./composer.js";
import { welcome } from "./welcome.js";

export { canChat };
export { followReply } from "./chat/scroll.js";

/** @typedef {import("../cluster.js").Cluster} Cluster */
/** @typedef {import("../cluster.js").Status} Status */

const page = {
  /** The list is a panel only on a narrow screen. @type {"" | "history" | "settings"} */
  panel: "",
  /** As last drawn. */
  id: NEW,
  /** @type {string | undefined} */
  model: undefined,
};

/** @param {string} model */
export function openChat(model) {
  setSetting("model", model);
  goTo(NEW);
}

/** @param {string} model */
export function chatButton(model) {
  return canChat(model) && button("Chat", () => openChat(model), { class: "primary" });
}

/**
 * @param {Cluster} cluster
 * @param {string} [asked]
 */
export function chatView(cluster, asked = NEW) {
  if (!isReady()) return h("p.chat-opening.muted", {}, "Opening your conversations…");
  const id = exists(asked) ? asked : NEW;
  const models = chatModels(cluster);
  // Until the catalogue has come, a name that is not among them may be an alias.
  const model = [header(id).model, setting("model"), ...models].find(
    (it) => it && (models.includes(it) || !store.models),
  );
  const status = cluster.instances.find((it) => model && it.model === resolved(model))?.status;
  const held = body(id);
  const tree = held && new Tree(held);
  const path = tree?.branch(header(id).shown) ?? [];
  Object.assign(page, { id, model });

  const editLast = () => {
    const last = path.findLast(({ role }) => role === "user");
    if (last && !isAnswering(id)) startEditing(last);
  };
  const leaveList = () => {
    if (page.panel === "history") page.panel = "";
    focusComposer();
    redraw();
  };
  const files = [...path.flatMap((it) => it.attachments ?? []), ...(held?.unsent ?? [])];
  const isEmpty = id === NEW || (tree && !path.length);
  return h(
    "div.chat",
    { class: page.panel && `shows-${page.panel}` },
    h("h1.unseen", {}, "Chat"),
    conversationList(id, leaveList),
    h(
      "section.talk",
      {},
      toolbar(id, models, model, status),
      storageAlert(),
      h(
        "div.log",
        { key: id, role: "log", "aria-label": "Conversation", tabindex: 0 },
        asked !== id && h("p.alert", {}, absence(asked)),
        isEmpty ? emptyLog(cluster, model, status) : tree && transcript(id, tree, model, status),
      ),
      model && !takesPictures(model) && files.some(isPicture) && picturesNote(model),
      model && composer(id, model, editLast),
    ),
    page.panel === "settings" && settingsPanel(id, closePanel),
  );
}

function closePanel() {
  const opener = document.querySelector(`.toolbar .${page.panel}-toggle`);
  page.panel = "";
  if (opener instanceof HTMLElement) opener.focus();
  redraw();
}

/** @param {string} id */
function absence(id) {
  return `That conversation ${header(id).deleted ? "was deleted" : "is not in this browser"}.`;
}

/** @param {string} model */
function picturesNote(model) {
  const text = `${shortName(model)} takes no pictures, so it gets this conversation without them.`;
  return h("p.talk-note.muted.small", {}, text);
}

function storageAlert() {
  const fault = storageFault();
  if (!fault) return null;
  const atRisk = unsavedConversations();
  const save = () => exportFile(atRisk, "json").catch(notify);
  const buttons = [button("Try again", retryStorage), atRisk.length > 0 && button("Export", save)];
  return h("div.alert.bad", { role: "alert" }, h("p", {}, fault), h("div.row", {}, buttons));
}

/**
 * @param {string} id
 * @param {string[]} models
 * @param {string | undefined} model
 * @param {Status | undefined} status
 */
function toolbar(id, models, model, status) {
  const choose = (/** @type {string} */ choice) => {
    setSetting("model", choice);
    if (id !== NEW) update(id, { model: choice });
  };
  const name = (/** @type {string} */ it) =>
    resolved(it) === it ? shortName(it) : `${it} (${shortName(resolved(it))})`;
  const onchange = (/** @type {{ target: HTMLInputElement }} */ { target }) =>
    setSetting("noThinking", target.checked ? "" : "yes");
  const think = h("input", { type: "checkbox", checked: !setting("noThinking"), onchange });
  /** @type {(panel: "history" | "settings", label: string, isMarked?: boolean) => import("../dom.js").View} */
  const toggle = (panel, label, isMarked) =>
    iconButton(panel, label, () => (page.panel = page.panel === panel ? "" : panel), {
      class: `quiet icon ${panel}-toggle${isMarked ? " marked" : ""}`,
      "aria-expanded": page.panel === panel,
    });
  return h(
    "div.toolbar",
    {},
    toggle("history", "Chats"),
    h(
      "div.row",
      {},
      model && select("Model", [...new Set([...models, model])], model, choose, name),
      model && (status ? badge(status) : h("span.tag", {}, "Loads when asked")),
      model && canToggleThinking(model) && h("label.row", {}, think, "Think first"),
    ),
    toggle("settings", "Settings", hasSettings(id)),
  );
}

/**
 * @param {Cluster} cluster
 * @param {string | undefined} model
 * @param {Status | undefined} status
 */
function emptyLog(cluster, model, status) {
  if (status?.detail) return h("p.alert", {}, h("span", {}, sentence(status.detail)));
  if (model)
    return h("p.empty", {}, `Ask ${shortName(model)} anything. It runs on your own machines.`);
  const link = h("a", { href: "#/models" }, "Download a model");
  return welcome(cluster) ?? h("p.empty", {}, h("span", {}, link, " to chat with it."));
}

/**
 * Listens to the whole window, while this page is shown and nothing else has dealt with the event.
 * @param {string} type
 * @param {(event: any) => unknown} listener
 */
function onPage(type, listener) {
  addEventListener(type, (event) => {
    const isInFront = document.querySelector(".chat") && !document.querySelector("dialog[open]");
    if (isInFront && !event.defaultPrevented) listener(event);
  });
}

function focusSearch() {
  const field = document.querySelector(".history input");
  if (!(field instanceof HTMLElement)) return;
  if (!field.offsetParent) page.panel = "history";
  redraw();
  requestAnimationFrame(() => field.focus());
}

onPage("keydown", (/** @type {KeyboardEvent} */ event) => {
  const command = (event.metaKey || event.ctrlKey) && event.key?.toLowerCase();
  if (event.key === "Escape" && !event.isComposing) {
    if (isAnswering(page.id)) stopReplies(page.id);
    else if (page.panel) closePanel();
  } else if (command === "k" && (event.metaKey || !navigator.userAgent.includes("Mac"))) {
    // On a Mac, Control-K deletes the rest of a line.
    event.preventDefault();
    focusSearch();
  } else if (command === "o" && event.shiftKey) {
    event.preventDefault();
    goTo(NEW);
    focusComposer();
  }
});

const dropping = takesFiles((files) => page.model && attach(page.id, files, page.model));
onPage("dragover", dropping.ondragover);
onPage("drop", dropping.ondrop);
