// Where the next message is written.

import { attach, send, update } from "../chat/actions.js";
import { body, change, header } from "../chat/history.js";
import { isAnswering, stopReplies } from "../chat/underway.js";
import { h } from "../dom.js";
import { notify } from "../store.js";
import { button } from "../widgets.js";
import { fileList } from "./chat/files.js";
import { iconButton } from "./chat/icons.js";
import { followAgain } from "./chat/scroll.js";

/** The key code of any key that an input method has taken. */
const COMPOSING = 229;

const isTouchScreen = () => matchMedia("(pointer: coarse)").matches;

export function focusComposer() {
  // On a phone, that would raise the keyboard over the reply.
  if (isTouchScreen()) return;
  const field = document.querySelector(".composer textarea") ?? document.querySelector("textarea");
  if (field instanceof HTMLElement) field.focus();
}

/** @param {KeyboardEvent} event */
export function isSendKey(event) {
  // Safari ends a composition before it reports the Enter that did so.
  if (event.key !== "Enter" || event.isComposing || event.keyCode === COMPOSING) return false;
  // A phone has no Shift-Enter, so there Enter starts a new line.
  return event.metaKey || event.ctrlKey || !(event.shiftKey || isTouchScreen());
}

/**
 * The props of an element that files may be pasted into or dropped on.
 * @param {(files: File[]) => unknown} attach
 */
export function takesFiles(attach) {
  const take = (/** @type {ClipboardEvent & DragEvent} */ event) => {
    const given = event.clipboardData ?? event.dataTransfer;
    // Office programs copy a picture of the text along with it.
    if (!given?.files.length || (event.clipboardData && given.types.includes("text/rtf"))) return;
    event.preventDefault();
    attach([...given.files]);
  };
  const ondragover = (/** @type {DragEvent} */ event) => {
    if (event.dataTransfer?.types.includes("Files")) event.preventDefault();
  };
  return { onpaste: take, ondrop: take, ondragover };
}

/** Safari may collect a chooser that nothing refers to, and then says nothing. */
const chooser = Object.assign(document.createElement("input"), { type: "file", multiple: true });

/**
 * @param {string} accept
 * @param {(files: File[]) => unknown} take
 */
export function pickFiles(accept, take) {
  const onchange = () => take([...(chooser.files ?? [])]);
  Object.assign(chooser, { accept, onchange, value: "" }).click();
}

/** @param {(files: File[]) => Promise<unknown>} attach */
export function pickPictures(attach) {
  pickFiles("image/*", (files) => attach(files).then(focusComposer));
}

/**
 * @param {string} id
 * @param {string} model
 * @param {() => void} editLast
 */
export function composer(id, model, editLast) {
  const take = (/** @type {File[]} */ files) => attach(id, files, model).then(focusComposer);
  const submit = async () => {
    if (!(await send(id, model).catch(notify))) return;
    // A key that is pressed before the next drawing would otherwise bring the text back.
    const field = document.querySelector(".composer textarea");
    if (field instanceof HTMLTextAreaElement) field.value = "";
    followAgain();
    focusComposer();
  };
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    const isUp = event.key === "ArrowUp" && !event.isComposing && !header(id).draft;
    if (!isUp && !isSendKey(event)) return;
    event.preventDefault();
    if (isUp) editLast();
    else submit();
  };
  const field = {
    "aria-label": "Message",
    placeholder: "Message",
    rows: 1,
    dir: "auto",
    value: header(id).draft,
    oninput: (/** @type {any} */ { target }) => update(id, { draft: target.value }),
    onkeydown,
    mounted: focusComposer,
  };
  const stop = () => {
    stopReplies(id);
    focusComposer();
  };
  return h(
    "div.composer",
    { onpaste: takesFiles(take).onpaste },
    fileList(body(id)?.unsent, (unsent) => change({ id, unsent })),
    iconButton("attach", "Attach files", () => pickFiles("", take)),
    h("textarea", field),
    // Beside Send and not in its place, where the second click of a double click would land.
    isAnswering(id) && button("Stop", stop),
    button("Send", submit, { class: "primary", "aria-disabled": isAnswering(id) }),
  );
}
