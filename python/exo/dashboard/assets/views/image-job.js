// One request's pictures: their progress and previews, and what can be done with each.

import { h } from "../dom.js";
import { count, duration, joined, shortName } from "../format.js";
import { forget } from "../images/jobs.js";
import { ask, redraw } from "../store.js";
import { badge, bar, button, sentence } from "../widgets.js";

/** @typedef {import("../images/jobs.js").Job} Job */
/** @typedef {import("../images/jobs.js").Picture} Picture */
/** @typedef {import("../cluster.js").Status} Status */

const NAME_CHARACTERS = 40;

/** @type {{ url: string, alt: string } | null} */
let enlarged = null;

/**
 * @param {Job} job
 * @param {Status | undefined} status The model's.
 * @param {(picture: Blob) => void} edit
 */
export function jobView(job, status, edit) {
  const { model, prompt, pictures, stopper, error } = job;
  const isStopped = !stopper && !error && pictures.length < job.count;
  const remove = async () => {
    const question = `Remove ${count(pictures.length, "picture")}? The node has no copy.`;
    if (!pictures.length || (await ask(question, "Remove"))) forget(job);
    redraw();
  };
  return h(
    "article.card.stack.job",
    { key: job, "aria-label": prompt, "aria-busy": Boolean(stopper) },
    h(
      "header",
      {},
      h(
        "div",
        {},
        h("p.prompt", { dir: "auto", title: prompt }, prompt),
        h("p.muted.small", {}, joined(shortName(model), isStopped && "stopped")),
      ),
      stopper
        ? button("Stop", () => stopper.abort())
        : button("Remove", remove, { class: "quiet" }),
    ),
    stopper && progressView(job, status),
    error && h("p.alert.bad", { role: "alert" }, h("span", {}, sentence(error))),
    pictures.length > 0 &&
      h(
        "div.pictures",
        {},
        pictures.map((picture) => pictureView(picture, prompt, edit)),
      ),
  );
}

/**
 * @param {Job} job
 * @param {Status | undefined} status
 */
function progressView({ progress, count: pictures }, status) {
  if (!progress) {
    const isReady = !status || status.tone === "good";
    return h("p", {}, badge(isReady ? { label: "Waiting for the model", tone: "busy" } : status));
  }
  const { index, stage, steps_done: done, steps } = progress;
  const doing = { encoding: "Reading the prompt", decoding: "Finishing" }[stage];
  const text = joined(
    pictures > 1 && `Picture ${index + 1} of ${pictures}`,
    doing ?? `${done} of ${count(steps, "step")}`,
  );
  return h("div.gauge", {}, h("span.muted.small", {}, text), bar("Steps", done / steps));
}

/**
 * @param {Picture} picture
 * @param {string} prompt
 * @param {(picture: Blob) => void} edit
 */
function pictureView(picture, prompt, edit) {
  const { file, format, facts } = picture;
  const { url, blob } = file;
  if (!facts) return h("figure", {}, h("img", { src: url, alt: "Preview" }));
  const { size, seed, steps, seconds } = facts;
  const words = prompt.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? ["image"];
  const name = [...words.join("-")].slice(0, NAME_CHARACTERS).join("");
  const download = `${name}-${seed}.${format === "jpeg" ? "jpg" : format}`;
  const about = [size.replace("x", "×"), `seed ${seed}`, count(steps, "step")];
  return h(
    "figure",
    {},
    button(h("img", { src: url, alt: prompt }), () => (enlarged = { url, alt: prompt }), {
      class: "zoom",
      "aria-label": "Enlarge",
    }),
    h(
      "figcaption.row.apart",
      {},
      h("span.muted.small", {}, joined(...about, duration(seconds * 1000))),
      h(
        "span.row",
        {},
        h("a.button", { href: url, download, onclick: () => (picture.isSaved = true) }, "Download"),
        button("Edit this", () => edit(blob)),
      ),
    ),
  );
}

export function enlargedView() {
  if (!enlarged) return null;
  const onclose = () => {
    enlarged = null;
    redraw();
  };
  const onclick = (/** @type {any} */ { currentTarget }) => currentTarget.close();
  const mounted = (/** @type {HTMLDialogElement} */ dialog) => dialog.showModal();
  return h(
    "dialog.enlarged",
    { key: enlarged, mounted, onclose, onclick, "aria-label": "Enlarged picture" },
    h("img", { src: enlarged.url, alt: enlarged.alt }),
  );
}
