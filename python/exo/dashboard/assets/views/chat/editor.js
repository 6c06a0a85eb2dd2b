// Rewriting a message.

import { edit } from "../../chat/actions.js";
import { h } from "../../dom.js";
import { notify, redraw } from "../../store.js";
import { button } from "../../widgets.js";
import { focusComposer, isSendKey } from "../composer.js";
import { fileList } from "./files.js";
import { followAgain } from "./scroll.js";

/** @typedef {import("../../chat/records.js").Message} Message */
/** @typedef {Pick<Message, "content" | "attachments">} Said */

/** By message. @type {Map<string, { said: Said, original: string }>} */
const edits = new Map();

// Unlike a draft, an edit is not stored.
addEventListener("beforeunload", (event) => {
  const isTyped = [...edits.values()].some(({ said, original }) => said.content !== original);
  if (isTyped) event.preventDefault();
});

/** @param {Message} message */
export function startEditing({ id, content, attachments }) {
  if (!edits.has(id)) edits.set(id, { said: { content, attachments }, original: content });
  redraw();
}

/**
 * Nothing, unless the message is being edited.
 * @param {string} id The conversation's.
 * @param {Message} message
 * @param {string | undefined} model
 */
export function editor(id, message, model) {
  const said = edits.get(message.id)?.said;
  if (!said) return undefined;
  const close = () => {
    edits.delete(message.id);
    focusComposer();
    redraw();
  };
  const save = async () => {
    if (!edits.has(message.id) || !(await edit(id, message, { ...said }, model).catch(notify)))
      return;
    followAgain();
    close();
  };
  const sends = message.role === "user" && model;
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const isSaving = isSendKey(event) && (sends || event.metaKey || event.ctrlKey);
    if (!isSaving && (event.key !== "Escape" || event.isComposing)) return;
    event.preventDefault();
    if (isSaving) save();
    else close();
  };
  const field = {
    "aria-label": "New version",
    dir: "auto",
    value: said.content,
    oninput: (/** @type {any} */ { target }) => (said.content = target.value),
    mounted: (/** @type {HTMLElement} */ element) => {
      element.focus();
      element.parentElement?.scrollIntoView({ block: "nearest" });
    },
    onkeydown,
  };
  return h(
    "div.editor",
    { key: `editor ${message.id}` },
    fileList(said.attachments, (left) => (said.attachments = left)),
    h("textarea", field),
    h(
      "div.row.end",
      {},
      h("span.muted.small", {}, "The old version is kept."),
      button("Cancel", close),
      button(sends ? "Save and send" : "Save", save, { class: "primary" }),
    ),
  );
}
