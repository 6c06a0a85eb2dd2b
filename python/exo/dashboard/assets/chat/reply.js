// Streams the model's next message into a conversation.

import { lines } from "../api.js";
import { messageOf, redraw, redrawPaced } from "../store.js";
import { save } from "./history.js";

/** @typedef {import("./history.js").Conversation} Conversation */
/** @typedef {import("./history.js").Message} Message */
/**
 * @typedef {object} Progress
 * @property {AbortController} stopper
 * @property {Conversation} conversation
 * @property {boolean} [isDiscarded]
 * @property {{ processed_tokens: number, total_tokens: number }} [prefill]
 * @property {number} began
 * @property {number} [firstAt]
 * @property {number} pieces
 */

/** The replies under way, by their conversation's id. @type {Map<string, Progress>} */
export const underWay = new Map();

addEventListener("pagehide", () => underWay.forEach(({ conversation }) => save(conversation)));

/**
 * @param {Conversation} conversation It ends with the user's message.
 * @param {Record<string, unknown>} options More fields of the request.
 */
export async function reply(conversation, options) {
  const { id, model } = conversation;
  const messages = conversation.messages.filter((it) => it.content || it.pictures).map(toSend);
  /** @type {Message} */
  const message = { role: "assistant", content: "", reasoning: "", model, ending: "stopped" };
  /** @type {Progress} */
  const progress = {
    stopper: new AbortController(),
    conversation,
    began: performance.now(),
    pieces: 0,
  };
  const { signal } = progress.stopper;
  conversation.messages.push(message);
  underWay.set(id, progress);
  save(conversation);
  redraw();
  try {
    const request = { model, messages, stream: true, ...options };
    for await (const line of lines("v1/chat/completions", request, signal)) {
      take(line, message, progress);
      redrawPaced();
    }
    if (message.ending === "stopped")
      throw new Error("The node stopped before the reply was complete.");
  } catch (error) {
    if (!signal.aborted) message.error = messageOf(error);
  }
  underWay.delete(id);
  if (!progress.isDiscarded) save(conversation);
  redraw();
}

/**
 * @param {string} line
 * @param {Message} message
 * @param {Progress} progress
 */
function take(line, message, progress) {
  const [, kind, text] = /^(data:|: \w+) (\{.*)/s.exec(line) ?? [];
  const data = text && JSON.parse(text);
  const firstTokenMs = () => (progress.firstAt ?? progress.began) - progress.began;
  if (kind === ": prefill_progress") {
    progress.prefill = data.PrefillProgressChunk;
  } else if (kind === ": generation_stats") {
    const [tokens, tokensPerSecond] = [data.generation_tokens, data.generation_tps];
    message.stats = { tokens, tokensPerSecond, firstTokenMs: firstTokenMs() };
  } else if (data?.error) {
    throw new Error(data.error.message);
  } else if (kind === "data:") {
    const [{ delta, finish_reason }] = data.choices;
    message.ending = finish_reason ?? message.ending;
    if (!delta.content && !delta.reasoning_content) return;
    message.content += delta.content ?? "";
    message.reasoning += delta.reasoning_content ?? "";
    // Until the node's own figures come, a piece counts as a token, which it nearly always is.
    const now = performance.now();
    progress.firstAt ??= now;
    const tokensPerSecond = (progress.pieces * 1000) / Math.max(now - progress.firstAt, 1);
    message.stats = { tokens: ++progress.pieces, tokensPerSecond, firstTokenMs: firstTokenMs() };
  }
}

/** Stops a reply whose conversation is being deleted. @param {string} id */
export function discard(id) {
  const progress = underWay.get(id);
  if (progress) Object.assign(progress, { isDiscarded: true }).stopper.abort();
}

/** @param {Message} message */
function toSend({ role, content, pictures, reasoning }) {
  if (!pictures) return { role, content, reasoning_content: reasoning || undefined };
  const parts = pictures.map((url) => ({ type: "image_url", image_url: { url } }));
  return { role, content: [...parts, { type: "text", text: content }] };
}
