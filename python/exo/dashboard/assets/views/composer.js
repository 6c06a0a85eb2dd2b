// Where the next message is written.

import { readPicture } from "../chat/pictures.js";
import { underWay } from "../chat/reply.js";
import { h } from "../dom.js";
import { notify, redraw } from "../store.js";
import { button } from "../widgets.js";

/** By conversation; the new one's id is empty. @type {Map<string, { text: string, pictures: string[] }>} */
const drafts = new Map();

export function focusComposer() {
  // On a phone, that would raise the keyboard over the reply.
  if (matchMedia("(pointer: fine)").matches) document.querySelector("textarea")?.focus();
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

/** @param {(files: File[]) => Promise<unknown>} attach */
export function pickPictures(attach) {
  const input = Object.assign(document.createElement("input"), {
    type: "file",
    accept: "image/*",
    multiple: true,
  });
  input.onchange = () => attach([...(input.files ?? [])]).then(focusComposer);
  input.click();
}

/**
 * @param {string} id
 * @param {boolean} sees Whether the model takes pictures.
 * @param {(message: import("../chat/history.js").Message) => void} deliver
 */
export function composer(id, sees, deliver) {
  const draft = drafts.get(id) ?? { text: "", pictures: [] };
  drafts.set(id, draft);
  const send = () => {
    const content = draft.text.trim();
    if (underWay.has(id) || !(content || draft.pictures.length)) return;
    const pictures = draft.pictures.length ? draft.pictures : undefined;
    Object.assign(draft, { text: "", pictures: [] });
    deliver({ role: "user", content, pictures });
  };
  const stop = () => underWay.get(id)?.stopper.abort();
  const attach = async (/** @type {File[]} */ files) => {
    if (!sees) return notify("This model takes no pictures. Search Models for “vision”.");
    for (const file of files)
      await readPicture(file).then((url) => draft.pictures.push(url), notify);
    redraw();
  };
  const choose = () => pickPictures(attach);
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") stop();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    send();
  };
  const oninput = (/** @type {{ target: HTMLTextAreaElement }} */ { target }) =>
    (draft.text = target.value);
  const field = { "aria-label": "Message", placeholder: "Message", rows: 1, dir: "auto" };
  const thumbnails = draft.pictures.map((src, index) =>
    button(
      h("img", { src, alt: `Remove picture ${index + 1}` }),
      () => draft.pictures.splice(index, 1),
      { class: "quiet", title: "Remove" },
    ),
  );
  return h(
    "div.composer",
    takesFiles(attach),
    thumbnails.length > 0 && h("div.row.attached", {}, thumbnails),
    sees && button("+", choose, { "aria-label": "Attach pictures", title: "Attach pictures" }),
    h("textarea", { ...field, value: draft.text, oninput, onkeydown, mounted: focusComposer }),
    underWay.has(id) ? button("Stop", stop) : button("Send", send, { class: "primary" }),
  );
}
