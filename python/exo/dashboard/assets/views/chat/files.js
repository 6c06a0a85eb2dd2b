// The files of a message.

import { isPicture, sizeOf } from "../../chat/attachments.js";
import { h } from "../../dom.js";
import { bytes } from "../../format.js";
import { redraw } from "../../store.js";
import { icon, iconButton } from "./icons.js";

/** @typedef {import("../../chat/records.js").Attachment} Attachment */

/**
 * @param {Attachment[] | undefined} attachments
 * @param {(left: Attachment[]) => unknown} [change] If given, each can be removed.
 */
export function fileList(attachments = [], change) {
  const items = attachments.map((it, index) => {
    const { name, data } = it;
    const face = isPicture(it)
      ? h("img", { src: data, alt: "Attached picture", title: name, onload: redraw })
      : [icon("file"), h("bdi", { title: name }, name), h("span.muted", {}, bytes(sizeOf(it)))];
    const label = `Remove ${name || `picture ${index + 1}`}`;
    const remove = () => change?.(attachments.toSpliced(index, 1));
    const kind = isPicture(it) ? "picture" : "document";
    return h("li", { class: kind }, face, change && iconButton("close", label, remove));
  });
  return items.length > 0 && h("ul.row.chat-files", { class: change && "removable" }, items);
}
