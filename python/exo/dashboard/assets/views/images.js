// Making and editing pictures.

import { availableModels, makesImages } from "../cluster.js";
import { h } from "../dom.js";
import { shortName } from "../format.js";
import { hold, readInput, release } from "../images/files.js";
import { jobUnderWay, jobs, start } from "../images/jobs.js";
import { choose, fieldsOf, optionsOf, valueOf } from "../images/options.js";
import { setSetting, setting } from "../settings.js";
import { ask, messageOf, notify, redraw } from "../store.js";
import { badge, button, select, sentence } from "../widgets.js";
import { focusComposer, pickPictures, takesFiles } from "./composer.js";
import { enlargedView, jobView } from "./image-job.js";
import { modelsLink } from "./models.js";

/** @typedef {import("../cluster.js").Cluster} Cluster */
/** @typedef {import("../images/options.js").Option} Option */

const MODEL_SETTING = "image.model";

const draft = {
  prompt: "",
  /** @type {import("../images/files.js").PictureFile[]} */
  inputs: [],
  /** Whether the user has added to it since it was last sent. */
  isUnsent: false,
  /** Why the last thing that the user tried here did nothing. */
  problem: "",
};

/** What the form that was drawn last does with files. @type {(files: File[]) => void} */
let takeFiles = () => {};

// These count anywhere on the page, wherever the focus is.
for (const type of /** @type {const} */ (["paste", "drop", "dragover"])) {
  addEventListener(type, (/** @type {any} */ event) => {
    if (document.querySelector(".images form")) takesFiles(takeFiles)[`on${type}`](event);
  });
}
addEventListener("keydown", ({ key, isComposing }) => {
  const isHere = document.querySelector(".images") && !document.querySelector("dialog[open]");
  if (key === "Escape" && !isComposing && isHere) jobUnderWay()?.stopper?.abort();
});

/** @param {string} problem Empty withdraws it. */
function complain(problem) {
  draft.problem = problem;
  redraw();
}

/** @param {string} model */
function use(model) {
  setSetting(MODEL_SETTING, model);
  complain("");
}

/** @param {string} model */
export function imagesButton(model) {
  const open = () => {
    use(model);
    location.hash = "#/images";
  };
  return button("Images", open, { class: "primary" });
}

/** @param {Cluster} cluster */
export function imagesView(cluster) {
  const tasksOf = (/** @type {string} */ model) => cluster.cards.get(model)?.tasks ?? [];
  const statusOf = (/** @type {string} */ model) =>
    cluster.instances.find((instance) => instance.model === model)?.status;
  const models = availableModels(cluster).filter((it) => makesImages(tasksOf(it)));
  const model = [setting(MODEL_SETTING), ...models].find((it) => models.includes(it));
  const edit = async (/** @type {Blob} */ picture) => {
    const editor = [model ?? "", ...models].find((it) => tasksOf(it).includes("ImageToImage"));
    if (!editor) return notify("No downloaded model edits pictures. Search Models for “edit”.");
    const wouldLose = draft.isUnsent && (draft.prompt.trim() || draft.inputs.length);
    const question = "Replace the prompt and the pictures that you have not sent?";
    if (wouldLose && !(await ask(question, "Replace"))) return;
    use(editor);
    draft.inputs.forEach(release);
    Object.assign(draft, { prompt: "", inputs: [hold(picture)], isUnsent: false });
    document.querySelector("main")?.scrollTo(0, 0);
    focusComposer();
  };
  const none = h("span", {}, modelsLink("Download an image model", "images"), " to make pictures.");
  const note = "Pictures are kept until this page is closed. Download those that you want.";
  return h(
    "div.page.images",
    {},
    h("h1.unseen", {}, "Images"),
    model ? form(model, models, cluster, statusOf(model)) : h("p.card.muted", {}, none),
    h(
      "section.stack",
      { "aria-label": "Results" },
      jobs.map((job) => jobView(job, statusOf(job.model), edit)),
      model && h("p.muted.small.note", {}, note),
    ),
    enlargedView(),
  );
}

/** @param {File[]} files */
async function attach(files) {
  complain("");
  for (const file of files) {
    try {
      const input = hold(await readInput(file));
      Object.assign(draft, { inputs: [...draft.inputs, input], isUnsent: true });
    } catch (error) {
      complain(messageOf(error));
    }
  }
  redraw();
}

/**
 * @param {string} model
 * @param {string[]} models
 * @param {Cluster} cluster
 * @param {import("../cluster.js").Status | undefined} status
 */
function form(model, models, cluster, status) {
  const tasks = cluster.cards.get(model)?.tasks ?? [];
  const [generates, edits] = ["TextToImage", "ImageToImage"].map((it) => tasks.includes(it));
  const inputs = edits ? draft.inputs : [];
  const isEdit = inputs.length > 0 || !generates;
  const options = optionsOf(model, cluster);
  const submit = (/** @type {Event} */ event) => {
    event.preventDefault();
    if (jobUnderWay()) return;
    if (!draft.prompt.trim()) return document.querySelector("textarea")?.focus();
    if (isEdit && !inputs.length) return complain("This model only edits. Add a picture first.");
    Object.assign(draft, { isUnsent: false, problem: "" });
    const blobs = inputs.map(({ blob }) => blob);
    start(model, draft.prompt.trim(), fieldsOf(options, model), blobs);
    // On a phone, the form fills the screen.
    requestAnimationFrame(() => document.querySelector(".job")?.scrollIntoView({ block: "start" }));
  };
  const onkeydown = (/** @type {KeyboardEvent} */ event) => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) submit(event);
  };
  const oninput = (/** @type {{ target: HTMLTextAreaElement }} */ { target }) =>
    Object.assign(draft, { prompt: target.value, isUnsent: true });
  const placeholder = isEdit ? "Say what to change" : "Describe a picture";
  const prompt = { "aria-label": "Prompt", placeholder, rows: 3, dir: "auto", value: draft.prompt };
  const refuse = () => complain("This model does not edit pictures. Search Models for “edit”.");
  takeFiles = edits ? attach : refuse;
  const fields = (/** @type {boolean} */ hasChoices) =>
    h(
      "div.fields",
      {},
      options.filter((it) => Boolean(it.choices) === hasChoices).map((it) => field(it, model)),
    );
  const changed = options.filter((it) => !it.choices && valueOf(it, model).trim());
  const summary = changed.map(({ label }) => label.toLowerCase()).join(", ");
  return h(
    "form.card.stack",
    { onsubmit: submit },
    h(
      "div.row.model",
      {},
      select("Model", models, model, use, shortName),
      status ? badge(status) : h("span.tag", {}, "Loads when asked"),
    ),
    status?.detail && h("p.alert", {}, h("span", {}, sentence(status.detail))),
    h("textarea", { ...prompt, oninput, onkeydown, mounted: focusComposer }),
    edits && inputsView(),
    draft.problem && h("p.error", { role: "alert" }, draft.problem),
    fields(true),
    h(
      "details",
      {},
      h("summary", {}, summary ? `Advanced: ${summary}` : "Advanced"),
      fields(false),
    ),
    h("button.primary", { "aria-busy": Boolean(jobUnderWay()) }, isEdit ? "Edit" : "Generate"),
  );
}

function inputsView() {
  const remove = (/** @type {number} */ index) => release(draft.inputs.splice(index, 1)[0]);
  const thumbnails = draft.inputs.map(({ url }, index) =>
    button(h("img", { src: url, alt: `Remove picture ${index + 1}` }), () => remove(index), {
      class: "quiet",
      title: "Remove",
    }),
  );
  const label = thumbnails.length ? "Add another" : "Add a picture to edit";
  return h(
    "div.row.attached",
    {},
    thumbnails,
    button(label, () => pickPictures(attach)),
  );
}

/**
 * @param {Option} option
 * @param {string} model
 */
function field(option, model) {
  const { name, label, choices, hint, keys } = option;
  const value = valueOf(option, model);
  const set = (/** @type {string} */ text) => choose(option, model, text);
  const oninput = (/** @type {{ target: HTMLInputElement }} */ { target }) => {
    set(target.value);
    redraw();
  };
  const control = choices
    ? select(label, choices, value, set, (choice) => choice.replace("x", "×"))
    : h("input", { value, oninput, placeholder: hint, inputmode: keys, autocomplete: "off" });
  const caption = h("span.muted.small", {}, label);
  return h("label", { key: name, class: !choices && !keys && "wide" }, caption, control);
}
