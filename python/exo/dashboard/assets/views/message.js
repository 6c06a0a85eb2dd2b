// One message of a conversation.

import { h } from "../dom.js";
import { count, duration, figure, joined, shortName } from "../format.js";
import { MarkdownDocument } from "../markdown/document.js";
import { badge, bar, copyButton, sentence } from "../widgets.js";

/** @typedef {import("../chat/history.js").Message} Message */
/** @typedef {import("../dom.js").View} View */

/** @type {Record<string, string>} */
const ENDINGS = { stopped: "stopped", length: "cut off at the length limit" };

/**
 * A view that is the same object as before is not compared again.
 * @type {WeakMap<Message, { markdown: MarkdownDocument, text: string, isStreaming: boolean, view: View }>}
 */
const parsed = new WeakMap();

/**
 * @param {Message} message
 * @param {boolean} isStreaming
 */
function body(message, isStreaming) {
  const known = parsed.get(message);
  const text = message.content;
  if (known?.text === text && known.isStreaming === isStreaming) return known.view;
  const markdown = known?.markdown ?? new MarkdownDocument();
  const view = h("div.prose", {}, markdown.views(text, isStreaming));
  parsed.set(message, { markdown, text, isStreaming, view });
  return view;
}

/**
 * @param {import("../chat/reply.js").Progress} progress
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
 * @param {Message} message
 * @param {object} context
 * @param {import("../chat/reply.js").Progress} [context.progress] Set while it is being written.
 * @param {import("../cluster.js").Status} [context.status]
 * @param {import("../dom.js").Child} [context.controls]
 */
export function messageView(message, { progress, status, controls }) {
  const { role, content, reasoning, model, stats, ending, error } = message;
  if (role === "user") {
    const pictures = message.pictures?.map((src) => h("img", { src, alt: "Attached picture" }));
    return h(
      "article.message.user",
      { "aria-label": "You", dir: "auto" },
      pictures && h("div.row", {}, pictures),
      content,
    );
  }
  const facts = joined(
    model && shortName(model),
    stats && stats.tokens > 1 && `${figure(stats.tokensPerSecond)} tok/s`,
    stats && count(stats.tokens, "token"),
    stats && `first after ${duration(stats.firstTokenMs)}`,
    !progress && !error && ENDINGS[ending ?? ""],
  );
  const summary = h("summary", {}, progress && !content ? "Thinking…" : "Reasoning");
  return h(
    "article.message.assistant",
    { "aria-label": "Reply", "aria-busy": Boolean(progress) },
    progress && !stats && waiting(progress, status),
    reasoning && h("details.reasoning", {}, summary, h("p", { dir: "auto" }, reasoning.trim())),
    body(message, Boolean(progress)),
    error && h("p.alert.bad", { role: "alert" }, h("span", {}, sentence(error))),
    h(
      "footer.row",
      {},
      h("span.muted.small", {}, facts),
      !progress && content && copyButton(content),
      controls,
    ),
  );
}
