// The page at /docs, which shows the node's OpenAPI document.

import { h, patch } from "../dom.js";
import { setting } from "../settings.js";
import { messageOf, onRedraw, redraw } from "../store.js";
import { fieldView, folded, prose, schemaView, setSchemas, typeOf } from "./schema.js";
import { trialView } from "./trial.js";

/** @typedef {import("../store.js").Json} Json */

const DEADLINE_MS = 60_000;

const page = {
  /** @type {Json | null} */
  api: null,
  error: "",
  filter: "",
  key: setting("key"),
};

/**
 * @param {string} place
 * @param {Json} content
 */
function contentView(place, content) {
  return Object.entries(content).map(([type, { schema }]) => [
    h("p.muted.small", {}, type, schema && `: ${typeOf(schema)}`),
    schema && schemaView(`${place} ${type}`, schema),
  ]);
}

/** @param {Json} operation */
function operationView(operation) {
  const { name, method, path, summary, description, parameters, requestBody } = operation;
  const parameter = (/** @type {Json} */ it) => {
    const schema = { description: it.description, ...it.schema };
    return fieldView(name, it.name, schema, [`in the ${it.in}`, it.required && "required"]);
  };
  const response = (/** @type {[string, Json]} */ [status, { description, content }]) =>
    folded(`${name} ${status}`, {}, [h("b", {}, status), " ", description], () =>
      contentView(`${name} ${status}`, content ?? {}),
    );
  const heading = [
    h("b.method", { class: method.toLowerCase() }, method),
    " ",
    h("span.path", {}, path),
    " ",
    h("span", {}, summary),
  ];
  return folded(name, { key: name, class: "operation" }, heading, () => [
    prose(description),
    parameters && [h("h3", {}, "Parameters"), h("ul.fields", {}, parameters.map(parameter))],
    requestBody && [h("h3", {}, "Body"), contentView(name, requestBody.content)],
    h("h3", {}, "Responses"),
    Object.entries(operation.responses).map(response),
    h("h3", {}, "Try it"),
    trialView(operation, page.key),
  ]);
}

/** @param {Json} api */
function sections({ paths }) {
  const words = page.filter.toLowerCase().split(/\s+/);
  /** @type {Map<string, Json[]>} */
  const byTag = new Map();
  for (const [path, methods] of Object.entries(paths)) {
    for (const [verb, operation] of Object.entries(methods)) {
      const [method, tag] = [verb.toUpperCase(), operation.tags?.[0] ?? "Other"];
      const name = `${method} ${path}`;
      const text = `${name} ${tag} ${operation.summary}`.toLowerCase();
      if (!words.every((word) => text.includes(word))) continue;
      byTag.set(tag, [...(byTag.get(tag) ?? []), { ...operation, name, method, path }]);
    }
  }
  if (byTag.size === 0) return h("p.muted", {}, "No route matches.");
  return Array.from(byTag, ([tag, operations]) =>
    h(
      "section.stack",
      { key: tag },
      h("h2", {}, tag),
      h("div.card.flush", {}, operations.map(operationView)),
    ),
  );
}

/**
 * @param {"filter" | "key"} name
 * @param {string} label
 * @param {string} type
 */
function input(name, label, type) {
  const oninput = (/** @type {{ target: HTMLInputElement }} */ { target }) => {
    page[name] = target.value;
    redraw();
  };
  return h("label", {}, label, h("input", { type, value: page[name], oninput }));
}

/** @param {Json} api */
function apiView(api) {
  return [
    h("h1", {}, `The API of exo ${api.info.version}`),
    prose(api.info.description),
    h(
      "div.row.inputs",
      {},
      input("filter", "Find a route", "search"),
      input("key", "API key, if the node has one", "password"),
    ),
    sections(api),
  ];
}

function draw() {
  const { api, error } = page;
  document.documentElement.dataset.theme = setting("theme");
  const brand = h("span.brand", {}, h("img", { src: "assets/bundled/icon.svg", alt: "" }), "exo");
  const links = [h("a", { href: "./" }, "Dashboard"), h("a", { href: "openapi.json" }, "OpenAPI")];
  const alert = error && h("p.alert.bad", { role: "alert" }, error);
  patch(/** @type {Element} */ (document.getElementById("app")), [
    h("header.top", {}, brand, h("nav", { "aria-label": "Pages" }, links)),
    h("main", {}, h("div.page.narrow", {}, alert, api && apiView(api))),
  ]);
}

async function load() {
  try {
    // The browser repeats the password that it was given for this page.
    const address = new URL("openapi.json", location.origin + location.pathname);
    const response = await fetch(address, { signal: AbortSignal.timeout(DEADLINE_MS) });
    if (!response.ok) throw new Error(`the node answered ${response.status}`);
    page.api = await response.json();
    setSchemas(page.api?.components.schemas);
  } catch (error) {
    page.error = `openapi.json could not be read: ${messageOf(error)}. Reload to try again.`;
  }
  redraw();
}

onRedraw(draw);
draw();
load();
