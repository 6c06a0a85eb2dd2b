// The forms that recur in `/state`.

/** @typedef {import("../store.js").Json} Json */

/**
 * The tag and the fields of a one-key object such as `{"RunnerIdle": {}}`.
 * @param {Json} union
 * @returns {[string, Json]}
 */
export function variant(union) {
  return Object.entries(union)[0];
}

/** @param {string[]} tasks A card's. */
export function makesImages(tasks) {
  return tasks.includes("TextToImage") || tasks.includes("ImageToImage");
}
