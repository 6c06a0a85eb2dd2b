// What the node is sent for a reply.

import { setting } from "../settings.js";
import { isPicture } from "./attachments.js";
import { canToggleThinking, takesPictures } from "./models.js";
import { samplingFields } from "./sampling.js";

/** @typedef {import("./records.js").Message} Message */

const ALTERNATIVES = 5;

/**
 * Whether a message got an error and nothing else. Sent again, it might get the same for ever.
 * @param {Message[]} path
 * @param {number} index
 */
export function wasRefused(path, index) {
  const next = path[index + 1];
  return path[index].role === "user" && Boolean(next?.error) && !next.content && !next.reasoning;
}

/**
 * All of a request but its messages. Throws if a setting is not valid.
 * @param {import("./records.js").Header} header
 * @param {string} model
 */
export function requestOptions({ sampling, logprobs }, model) {
  return {
    model,
    stream: true,
    ...samplingFields(sampling),
    ...(logprobs && { logprobs, top_logprobs: ALTERNATIVES }),
    ...(canToggleThinking(model) && { enable_thinking: !setting("noThinking") }),
  };
}

/**
 * @param {string} system
 * @param {Message[]} path
 * @param {string} model
 */
export function requestMessages(system, path, model) {
  const said = path.filter(
    (it, at) => (it.content || it.attachments?.length) && !wasRefused(path, at),
  );
  const messages = said.map((message) => toSend(message, takesPictures(model)));
  return system.trim() ? [{ role: "system", content: system }, ...messages] : messages;
}

/**
 * @param {Message} message
 * @param {boolean} sees
 */
function toSend({ role, content, attachments = [], reasoning }, sees) {
  const sent = attachments.filter((it) => sees || !isPicture(it));
  // The node's own words for a picture in an earlier turn, which it refuses in the last.
  const text = "[image omitted]\n".repeat(attachments.length - sent.length) + content;
  if (!sent.length) return { role, content: text, reasoning_content: reasoning || undefined };
  const parts = sent.map((it) =>
    isPicture(it)
      ? { type: "image_url", image_url: { url: it.data } }
      : { type: "file", file: { filename: it.name, file_data: it.data } },
  );
  return { role, content: text ? [...parts, { type: "text", text }] : parts };
}
