// Numbers as people read them.

/** Three digits at most, and no false precision for large values. @param {number} value */
export function figure(value) {
  return value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });
}

/** @param {number} count */
export function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  return `${figure(count / 1024 ** power)} ${units[power]}`;
}

/** Links are sold in bits. @param {number} bytesPerSecond */
export function linkSpeed(bytesPerSecond) {
  const bits = bytesPerSecond * 8;
  return bits >= 1e9 ? `${figure(bits / 1e9)} Gb/s` : `${figure(bits / 1e6)} Mb/s`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1) return `${figure(ms * 1000)} µs`;
  if (ms < 1000) return `${figure(ms)} ms`;
  if (ms < 90_000) return `${figure(ms / 1000)} s`;
  return ms < 5_400_000 ? `${figure(ms / 60_000)} min` : `${figure(ms / 3_600_000)} h`;
}

/** @param {number} fraction */
export function percent(fraction) {
  return `${Math.round(fraction * 100)}%`;
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/**
 * What an estimate or a placement predicts, if it says anything for this kind of model.
 * @param {string[]} tasks
 * @param {Record<string, any>} prediction
 */
export function predictedSpeed(tasks, { tokens_per_second, seconds_per_image }) {
  if (seconds_per_image) return `about ${duration(seconds_per_image * 1000)} a picture`;
  return tasks.includes("TextGeneration") && `about ${figure(tokens_per_second ?? 0)} tok/s`;
}

/** @param {string} modelId */
export function shortName(modelId) {
  return modelId.slice(modelId.lastIndexOf("/") + 1);
}

/** @param {string[]} names */
export function listed(names) {
  return new Intl.ListFormat("en-GB").format(names);
}

/** The time of day, after the date if that is not today. @param {string} time In RFC 3339. */
export function moment(time) {
  const date = new Date(time);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], {
    dateStyle: isToday ? undefined : "medium",
    timeStyle: "medium",
  });
}

/** The facts that are known, on one line. @param {unknown[]} facts */
export function joined(...facts) {
  return facts.filter(Boolean).join(" · ");
}
