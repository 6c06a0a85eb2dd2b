// One message of a conversation.

import { h } from "../dom.js";
import { count, duration, figure, joined, shortName } from "../format.js";
import { MarkdownDocument } from "../markdown/document.js";
import { badge, bar, sentence } from "../widgets.js";
import { fileList } from "./chat/files.js";

/** @typedef {import("../chat/records.js").Message} Message */
/** @typedef {import("../dom.js").Child} Child */
/** @typedef {import("../dom.js").View} View */

const ENDINGS = new Map([
  ["stopped", "stopped"],
  ["edited", "edited"],
  ["length", "cut off at the length limit"],
]);

/**
 * By message. A view that is the same object as before is not compared again.
 * @type {Map<string, { markdown: MarkdownDocument, text: string, isStreaming: boolean, view: View }>}
 */
const parsed = new Map();

/** @param {Message[]} shown */
export function forgetParsedExcept(shown) {
  const kept = new Set(shown.map(({ id }) => id));
  for (const id of parsed.keys()) if (!kept.has(id)) parsed.delete(id);
}

/**
 * @param {Message} message
 * @param {boolean} isStreaming
 */
function body({ id, content: text }, isStreaming) {
  const known = parsed.get(id);
  if (known?.text === text && known.isStreaming === isStreaming) return known.view;
  const markdown = known?.markdown ?? new MarkdownDocument();
  const view = h("div.prose", { key: id }, markdown.views(text, isStreaming));
  parsed.set(id, { markdown, text, isStreaming, view });
  return view;
}

/**
 * @param {import("../chat/underway.js").Progress} progress
 * @param {import("../cluster.js").Status | undefined} status The model's.
 */
function waiting({ prefill }, status) {
  if (!prefill) {
    const isReady = !status || status.tone === "good";
    return h("p", {}, badge(isReady ? { label: "Waiting for the model", tone: "busy" } : status));
  }
  const { processed_tokens: done, total_tokens: total } = prefill;
  const text = `Reading the prompt: ${done.toLocaleString("en")} of ${count(total, "token")}`;
  return h(
    "div.gauge.prefill",
    {},
    h("span.muted.small", {}, text),
    bar("Reading the prompt", done / total),
  );
}

/**
 * @typedef {object} Context
 * @property {import("../chat/underway.js").Progress} [progress] Set while it is being written.
 * @property {import("../cluster.js").Status} [status]
 * @property {Child} controls
 * @property {boolean} isRefused
 * @property {Child} editor Shown in place of the text, as is `heatmap`.
 * @property {Child} heatmap
 */

/**
 * @param {Message} message
 * @param {Context} context
 */
export function messageView(message, context) {
  return message.role === "user" ? questionView(message, context) : replyView(message, context);
}

/**
 * @param {Message} message
 * @param {Context} context
 */
function questionView({ id, content, attachments }, { controls, isRefused, editor }) {
  const note = isRefused && h("span.muted.small", {}, "Not answered, so left out of what follows");
  return h(
    "article.message.user",
    { "aria-label": "You", "data-id": id },
    editor || [
      fileList(attachments),
      content && h("p.said", { dir: "auto" }, content),
      h("footer.row", {}, note, h("span.controls", {}, controls)),
    ],
  );
}

/**
 * @param {Message} message
 * @param {Context} context
 */
function replyView(message, { progress, status, controls, editor, heatmap }) {
  const { id, content, reasoning, model, stats, ending, error } = message;
  const facts = joined(
    model && shortName(model),
    stats && stats.tokens > 1 && `${figure(stats.tokensPerSecond)} tok/s`,
    stats && count(stats.tokens, "token"),
    stats && `first after ${duration(stats.firstTokenMs)}`,
    !progress && !error && ENDINGS.get(ending ?? ""),
  );
  const summary = h("summary", {}, progress && !content ? "Thinking…" : "Reasoning");
  const thoughts = reasoning && h("p", { dir: "auto" }, reasoning.trim());
  return h(
    "article.message.assistant",
    { "aria-label": "Reply", "aria-busy": Boolean(progress), "data-id": id },
    progress && !stats && waiting(progress, status),
    thoughts && !heatmap && h("details.reasoning", {}, summary, thoughts),
    editor || heatmap || body(message, Boolean(progress)),
    error && h("p.alert.bad", { role: "alert" }, h("span", {}, sentence(error))),
    !editor &&
      h(
        "footer.row",
        { key: "footer" },
        h("span.controls", {}, controls),
        h("span.muted.small", {}, facts),
      ),
  );
}
