// Files for a message. The node reads a document's text, and says if it cannot.

import { bytes } from "../format.js";
import { readPicture } from "./pictures.js";

/** @typedef {import("./records.js").Attachment} Attachment */

/** As base64, they leave room for text in a request's 32 MiB. */
const MAX_MESSAGE_BYTES = 20 * 2 ** 20;

/** @param {Attachment} attachment */
export function isPicture({ data }) {
  return data.startsWith("data:image/");
}

/** @param {Attachment} attachment */
export function sizeOf({ data }) {
  const padding = data.endsWith("==") ? 2 : Number(data.endsWith("="));
  return ((data.length - data.indexOf(",") - 1) * 3) / 4 - padding;
}

/** SVG is read as its source. @param {File} file */
export function isPictureFile({ type }) {
  return type.startsWith("image/") && type !== "image/svg+xml";
}

/**
 * @param {File} file
 * @param {Attachment[]} others Those that the message has already.
 * @returns {Promise<Attachment>}
 */
export async function readAttachment(file, others) {
  const { name } = file;
  const checkRoom = (/** @type {number} */ size) => {
    if (others.reduce((sum, it) => sum + sizeOf(it), size) <= MAX_MESSAGE_BYTES) return;
    throw new Error(
      `“${name}” does not fit: a message's files may come to ${bytes(MAX_MESSAGE_BYTES)}.`,
    );
  };
  if (!file.size) throw new Error(`“${name}” is empty.`);
  if (isPictureFile(file)) {
    const picture = { name, data: await readPicture(file) };
    checkRoom(sizeOf(picture));
    return picture;
  }
  checkRoom(file.size);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name, data: String(reader.result) });
    reader.onerror = () => reject(new Error(`“${name}” is not a file that can be read.`));
    // A system's guess from the extension is often wrong: `.ts` is a video to most.
    reader.readAsDataURL(file.slice(0, file.size, "application/octet-stream"));
  });
}
