// What must be answered before anything else: the API key, and "are you sure?".

import { h } from "../dom.js";
import { refresh } from "../live.js";
import { setSetting, setting } from "../settings.js";
import { redraw, store } from "../store.js";
import { button } from "../widgets.js";

export function keyForm() {
  const onsubmit = (/** @type {SubmitEvent & { target: HTMLFormElement }} */ event) => {
    event.preventDefault();
    setSetting("key", String(new FormData(event.target).get("key")).trim());
    refresh();
  };
  const field = { name: "key", type: "password", required: true, autocomplete: "current-password" };
  const isRefused = setting("key") !== "" && setting("key") === store.refusedKey;
  return h(
    "form.card.key",
    { onsubmit },
    h("h1", {}, "This node needs its API key"),
    h("p.muted", {}, "It is the value of --api-key or EXO_API_KEY. This browser will remember it."),
    h("label", {}, "API key", h("input", { ...field, mounted: focus })),
    h("p.error", { role: "alert" }, isRefused && "The node did not accept that key."),
    h("button.primary", {}, "Unlock"),
  );
}

/** @param {HTMLElement} element */
function focus(element) {
  element.focus();
}

/** @param {import("../store.js").Question} question */
export function questionDialog(question) {
  const { text, action, details, resolve } = question;
  const onclose = (/** @type {{ target: HTMLDialogElement }} */ { target }) => {
    // This event comes late, so the next question may have been asked already.
    if (store.question === question) store.question = null;
    resolve(target.returnValue === "yes");
    redraw();
  };
  const close = (/** @type {string} */ answer) => (/** @type {any} */ event) =>
    event.target.closest("dialog").close(answer);
  const mounted = (/** @type {HTMLDialogElement} */ dialog) => dialog.showModal();
  return h(
    "dialog.card",
    { key: question, mounted, onclose, "aria-labelledby": "question" },
    h("p", { id: "question" }, text),
    details.length > 0 &&
      h(
        "ul.stack.muted",
        {},
        details.map((it) => h("li", {}, it)),
      ),
    h(
      "div.row.end",
      {},
      button("Cancel", close("no")),
      button(action, close("yes"), { class: "danger" }),
    ),
  );
}
