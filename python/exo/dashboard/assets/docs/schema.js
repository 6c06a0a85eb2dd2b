// JSON Schemas as lists of fields. Nested ones are drawn once opened, since some hold themselves.

import { h } from "../dom.js";
import { redraw } from "../store.js";

/** @typedef {import("../dom.js").Child} Child */
/** @typedef {import("../store.js").Json} Json */

const LIMITS = {
  default: "default",
  minimum: "at least",
  exclusiveMinimum: "above",
  maximum: "at most",
  exclusiveMaximum: "below",
  minLength: "length at least",
  maxLength: "length at most",
  minItems: "length at least",
  maxItems: "length at most",
  pattern: "matches",
};

/** @type {Json} */
let schemas = {};
/** @type {Set<string>} */
const opened = new Set();

/** @param {Json} named The document's components. */
export function setSchemas(named) {
  schemas = named;
}

const nameOf = (/** @type {Json} */ schema) => schema.$ref?.split("/").at(-1);
const resolved = (/** @type {Json} */ schema) => schemas[nameOf(schema)] ?? schema;

/**
 * @param {Json} schema
 * @returns {Json[]}
 */
function choices(schema) {
  return (schema.anyOf ?? schema.oneOf)?.flatMap(choices) ?? [schema];
}

/**
 * @param {Json} schema
 * @returns {string}
 */
export function typeOf(schema) {
  const names = choices(schema).flatMap((it) => {
    const values = "const" in it ? [it.const] : resolved(it).enum;
    if (values) return values.map((/** @type {unknown} */ value) => JSON.stringify(value));
    if (!it.items) return nameOf(it) ?? it.type ?? "any";
    return choices(it.items).length > 1
      ? `array of (${typeOf(it.items)})`
      : `array of ${typeOf(it.items)}`;
  });
  return [...new Set(names)].join(" | ");
}

/**
 * The kinds of object that a value may be or hold.
 * @param {Json} schema
 * @returns {Json[]}
 */
function objects(schema, seen = new Set()) {
  return choices(schema).flatMap((choice) => {
    const it = resolved(choice);
    if (seen.has(it)) return [];
    seen.add(it);
    if (it.properties) return [choice];
    const inner = it.anyOf || it.oneOf ? it : (it.items ?? it.additionalProperties);
    return typeof inner === "object" ? objects(inner, seen) : [];
  });
}

/**
 * A value with the required fields, to start a request from.
 * @param {Json} schema
 * @returns {unknown}
 */
export function example(schema, depth = 0) {
  const it = resolved(choices(resolved(schema))[0]);
  const given = it.const ?? it.default ?? it.enum?.[0];
  if (given !== undefined || depth > 8) return given ?? null;
  if (it.type === "array") return [example(it.items ?? {}, depth + 1)];
  if (it.type === "string") return "";
  if (it.type === "boolean") return false;
  if (it.type === "integer" || it.type === "number") return it.minimum ?? 1;
  const field = (/** @type {string} */ name) => [name, example(it.properties[name], depth + 1)];
  return Object.fromEntries((it.required ?? []).map(field));
}

/** A description, whose code is in backticks. @param {string | undefined} text */
export function prose(text) {
  const parts = text?.split(/`([^`]+)`/).map((it, at) => (at % 2 ? h("code", {}, it) : it));
  return parts && h("p", {}, parts);
}

/**
 * @param {string} place Unique in the page.
 * @param {import("../dom.js").Props} props
 * @param {Child} summary
 * @param {() => Child} content
 */
export function folded(place, props, summary, content) {
  const ontoggle = (/** @type {{ target: HTMLDetailsElement }} */ { target }) => {
    if (target.open) opened.add(place);
    else opened.delete(place);
    redraw();
  };
  const open = opened.has(place);
  const body = open && h("div.stack", {}, content());
  return h("details", { ...props, open, ontoggle }, h("summary", {}, summary), body);
}

/**
 * @param {string} place
 * @param {Json} schema
 * @returns {Child}
 */
function fieldsView(place, schema) {
  const { properties, required = [], description } = resolved(schema);
  const fields = Object.entries(properties).map(([name, it]) =>
    fieldView(place, name, it, [required.includes(name) && "required"]),
  );
  return [prose(description), h("ul.fields", {}, fields)];
}

/**
 * @param {string} place
 * @param {Json} schema
 */
function nested(place, schema) {
  return objects(schema).map((it, at) =>
    folded(`${place} ${at}`, {}, nameOf(it) ?? "Fields", () => fieldsView(`${place} ${at}`, it)),
  );
}

/**
 * @param {string} place
 * @param {string} name
 * @param {Json} schema
 * @param {(string | false)[]} notes
 */
export function fieldView(place, name, schema, notes) {
  const all = Object.assign({}, ...choices(schema), schema);
  const limits = Object.entries(LIMITS).map(
    ([key, label]) => all[key] != null && `${label} ${JSON.stringify(all[key])}`,
  );
  const facts = [typeOf(schema), ...notes, ...limits].filter(Boolean).join(" · ");
  return h(
    "li",
    {},
    h("p", {}, h("code", {}, name), " ", h("span.muted.small", {}, facts)),
    prose(schema.description),
    nested(`${place} ${name}`, schema),
  );
}

/**
 * @param {string} place
 * @param {Json} schema
 */
export function schemaView(place, schema) {
  return resolved(schema).properties ? fieldsView(place, schema) : nested(place, schema);
}
