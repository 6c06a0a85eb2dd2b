// Streams a request's pictures into a job. Jobs last until the page is closed.

import { NoAnswer, lines } from "../api.js";
import { messageOf, redraw } from "../store.js";
import { decode, hold, release } from "./files.js";

/**
 * @typedef {object} Picture
 * @property {import("./files.js").PictureFile} file
 * @property {string} format
 * @property {{ size: string, seed: number, steps: number, seconds: number }} [facts] Once it is final.
 * @property {boolean} [isSaved] Whether it has been downloaded.
 */
/**
 * @typedef {object} Job
 * @property {string} model
 * @property {string} prompt
 * @property {number} count
 * @property {Picture[]} pictures Only the last may be a preview.
 * @property {{ index: number, stage: string, steps_done: number, steps: number }} [progress]
 * @property {AbortController} [stopper] Set while it is under way.
 * @property {string} [error]
 */

const CUT_OFF = "The node stopped before the picture was complete.";

/** The newest first. @type {Job[]} */
export const jobs = [];

addEventListener("beforeunload", (event) => {
  const wouldLose = jobs.some((job) => job.stopper || job.pictures.some((it) => !it.isSaved));
  if (wouldLose) event.preventDefault();
});

export function jobUnderWay() {
  return jobs.find((job) => job.stopper);
}

/**
 * @param {string} model
 * @param {string} prompt
 * @param {Record<string, string | number>} options More fields of the request.
 * @param {Blob[]} inputs The pictures to edit.
 */
export async function start(model, prompt, options, inputs) {
  const stopper = new AbortController();
  /** @type {Job} */
  const job = { model, prompt, count: Number(options.n), pictures: [], stopper };
  jobs.unshift(job);
  redraw();
  const fields = { ...options, model, prompt, stream: true };
  const path = inputs.length ? "v1/images/edits" : "v1/images/generations";
  const isFinal = (/** @type {Picture} */ picture) => picture.facts;
  try {
    const body = inputs.length ? formOf(fields, inputs) : fields;
    for await (const line of lines(path, body, stopper.signal)) take(line, job);
    if (job.pictures.filter(isFinal).length < job.count) throw new Error(CUT_OFF);
  } catch (error) {
    if (!stopper.signal.aborted) job.error = error instanceof NoAnswer ? CUT_OFF : messageOf(error);
  }
  release(job.pictures.find((picture) => !isFinal(picture))?.file);
  job.pictures = job.pictures.filter(isFinal);
  job.stopper = undefined;
  redraw();
}

/**
 * @param {Record<string, unknown>} fields
 * @param {Blob[]} inputs
 */
function formOf(fields, inputs) {
  const form = new FormData();
  for (const [name, value] of Object.entries(fields)) form.append(name, String(value));
  for (const input of inputs) form.append("image[]", input);
  return form;
}

/**
 * @param {string} line
 * @param {Job} job
 */
function take(line, job) {
  const start = line.indexOf("{");
  if (start < 0) return;
  const event = JSON.parse(line.slice(start));
  if (event.error) throw new Error(event.error.message);
  if (line.startsWith(": image_progress")) {
    job.progress = event;
  } else {
    const { type, image_index: index, format, data, size, seed, steps, seconds } = event;
    release(job.pictures[index]?.file);
    const facts = type === "final" ? { size, seed, steps, seconds } : undefined;
    job.pictures[index] = { file: hold(decode(data.b64_json, format)), format, facts };
  }
  redraw();
}

/** @param {Job} job One that has ended. */
export function forget(job) {
  if (!jobs.includes(job)) return;
  job.pictures.forEach(({ file }) => release(file));
  jobs.splice(jobs.indexOf(job), 1);
}
