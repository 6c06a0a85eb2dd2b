// Talking to a model.

import { conversation, conversations, forget, newConversation } from "../chat/history.js";
import { discard, reply, underWay } from "../chat/reply.js";
import { availableModels } from "../cluster.js";
import { h } from "../dom.js";
import { shortName } from "../format.js";
import { setSetting, setting } from "../settings.js";
import { ask, redraw, store } from "../store.js";
import { badge, button, select, sentence } from "../widgets.js";
import { composer, focusComposer } from "./composer.js";
import { messageView } from "./message.js";
import { welcome } from "./welcome.js";

/** @typedef {import("../chat/history.js").Conversation} Conversation */
/** @typedef {import("../cluster.js").Cluster} Cluster */

const TITLE_CHARACTERS = 80;
/** A reader who has scrolled further than this from the end is left where they are. */
const FOLLOW_PIXELS = 40;

const page = {
  showsHistory: false,
  follows: true,
  scrolledTo: 0,
};

/** @param {string} id */
function card(id) {
  return store.models?.find((model) => model.id === id);
}

/** @param {string} model */
export function canChat(model) {
  return (card(model) ?? store.cluster?.cards.get(model))?.tasks.includes("TextGeneration") ?? true;
}

/** @param {string} model */
export function openChat(model) {
  setSetting("model", model);
  location.hash = "#/chat";
}

/** @param {string} model */
export function chatButton(model) {
  return canChat(model) && button("Chat", () => openChat(model), { class: "primary" });
}

/** Keeps the end of the conversation in sight. Called after each drawing. */
export function followReply() {
  const log = document.querySelector(".log");
  if (!log) return;
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  page.follows = isAtEnd || (page.follows && log.scrollTop >= page.scrolledTo);
  if (page.follows) log.scrollTop = log.scrollHeight;
  page.scrolledTo = log.scrollTop;
}

function followAgain() {
  Object.assign(page, { follows: true, scrolledTo: 0 });
}

/**
 * @param {Conversation} current
 * @param {string} model
 */
function answer(current, model) {
  followAgain();
  current.model = model;
  reply(current, canToggleThinking(model) ? { enable_thinking: !setting("noThinking") } : {});
}

/** @param {string} model */
function canToggleThinking(model) {
  return card(model)?.capabilities.includes("thinking_toggle");
}

/**
 * @param {Cluster} cluster
 * @param {string} [id]
 */
export function chatView(cluster, id = "") {
  const current = underWay.get(id)?.conversation ?? conversation(id);
  const models = availableModels(cluster).filter(canChat);
  const model = [current?.model, setting("model"), ...models].find(
    (it) => it && models.includes(it),
  );
  const status = cluster.instances.find((instance) => instance.model === model)?.status;
  return h(
    "div.chat",
    { class: page.showsHistory && "shows-history" },
    h("h1.unseen", {}, "Chat"),
    historyList(id),
    h(
      "section.talk",
      {},
      toolbar(models, model, status, current),
      h(
        "div.log",
        { key: id, mounted: followAgain, role: "log", "aria-label": "Conversation", tabindex: 0 },
        current ? transcript(current, model, status) : emptyLog(cluster, model, status),
      ),
      model && composerFor(current, model),
    ),
  );
}

/** @param {Conversation} about */
function titleOf({ messages }) {
  return [...(messages[0]?.content || "Picture").slice(0, 2 * TITLE_CHARACTERS)]
    .slice(0, TITLE_CHARACTERS)
    .join("");
}

/** @param {string} currentId */
function historyList(currentId) {
  const onclick = () => {
    page.showsHistory = false;
    redraw();
  };
  const remove = async (/** @type {Conversation} */ it) => {
    if (!(await ask(`Delete the conversation “${titleOf(it)}”?`, "Delete"))) return;
    discard(it.id);
    forget(it.id);
    if (it.id === currentId) location.hash = "#/chat";
    redraw();
  };
  const rows = conversations().map((it) =>
    h(
      "li",
      { key: it.id },
      h(
        "a",
        { href: `#/chat/${it.id}`, onclick, dir: "auto", "aria-current": it.id === currentId },
        titleOf(it),
      ),
      button("×", () => remove(it), { class: "quiet", "aria-label": `Delete ${titleOf(it)}` }),
    ),
  );
  return h(
    "nav.history",
    { "aria-label": "Conversations" },
    h("a.button", { href: "#/chat", onclick }, "New chat"),
    h("ul", {}, rows),
    h("p.muted.small", {}, "Kept in this browser only."),
  );
}

/**
 * @param {string[]} models
 * @param {string | undefined} model
 * @param {import("../cluster.js").Status | undefined} status
 * @param {Conversation | undefined} current
 */
function toolbar(models, model, status, current) {
  const choose = (/** @type {string} */ choice) => {
    setSetting("model", choice);
    if (current) current.model = choice;
  };
  const onchange = (/** @type {{ target: HTMLInputElement }} */ { target }) =>
    setSetting("noThinking", target.checked ? "" : "yes");
  const think = h("input", { type: "checkbox", checked: !setting("noThinking"), onchange });
  const toggle = { class: "history-toggle", "aria-expanded": page.showsHistory };
  return h(
    "div.row.toolbar",
    {},
    button("Chats", () => (page.showsHistory = !page.showsHistory), toggle),
    model && select("Model", models, model, choose, shortName),
    model && (status ? badge(status) : h("span.tag", {}, "Loads when asked")),
    model && canToggleThinking(model) && h("label.row", {}, think, "Think first"),
  );
}

/**
 * @param {Cluster} cluster
 * @param {string | undefined} model
 * @param {import("../cluster.js").Status | undefined} status
 */
function emptyLog(cluster, model, status) {
  if (status?.detail) return h("p.alert", {}, h("span", {}, sentence(status.detail)));
  if (model)
    return h("p.empty", {}, `Ask ${shortName(model)} anything. It runs on your own machines.`);
  const link = h("a", { href: "#/models" }, "Download a model");
  return welcome(cluster) ?? h("p.empty", {}, h("span", {}, link, " to chat with it."));
}

/**
 * @param {Conversation} current
 * @param {string | undefined} model
 * @param {import("../cluster.js").Status | undefined} status
 */
function transcript(current, model, status) {
  const progress = underWay.get(current.id);
  const regenerate = () => {
    if (!model || underWay.has(current.id)) return;
    current.messages.pop();
    answer(current, model);
    focusComposer();
  };
  const controls = model && !progress && button("Regenerate", regenerate, { class: "quiet" });
  return current.messages.map((message, index, all) =>
    messageView(message, index === all.length - 1 ? { progress, status, controls } : {}),
  );
}

/**
 * @param {Conversation | undefined} current
 * @param {string} model
 */
function composerFor(current, model) {
  const id = current?.id ?? "";
  const send = (/** @type {import("../chat/history.js").Message} */ message) => {
    const target = current ?? newConversation(model);
    target.messages.push(message);
    answer(target, model);
    location.hash = `#/chat/${target.id}`;
  };
  return composer(id, Boolean(card(model)?.capabilities.includes("vision")), send);
}
