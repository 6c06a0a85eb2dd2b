// Pictures as blobs, which the browser may keep on disk, and the addresses that show them.

import { readPicture } from "../chat/pictures.js";

/** @typedef {{ blob: Blob, url: string }} PictureFile */

const TYPES_THAT_NODES_READ = ["image/png", "image/jpeg", "image/webp", "image/gif"];
/** Four of them fit a request. */
const MAX_INPUT_BYTES = 7 * 2 ** 20;

/**
 * @param {Blob} blob
 * @returns {PictureFile}
 */
export function hold(blob) {
  return { blob, url: URL.createObjectURL(blob) };
}

/** @param {PictureFile | undefined} file */
export function release(file) {
  if (file) URL.revokeObjectURL(file.url);
}

/**
 * @param {string} base64
 * @param {string} format
 */
export function decode(base64, format) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Blob([bytes], { type: `image/${format}` });
}

/**
 * A file to edit. It loses nothing, unless it is too large or of a type that only the browser reads.
 * @param {File} file
 * @returns {Promise<Blob>}
 */
export async function readInput(file) {
  if (TYPES_THAT_NODES_READ.includes(file.type) && file.size <= MAX_INPUT_BYTES) return file;
  return decode((await readPicture(file)).split(",")[1], "jpeg");
}
