// Streams the model's next message into a conversation, saving it as it grows.

import { lines } from "../api.js";
import { messageOf, redrawPaced } from "../store.js";
import { change, header, heldBody, watch } from "./history.js";
import { keepUnsaved } from "./outbox.js";
import { tombstone } from "./records.js";
import { ReplyReader } from "./stream.js";
import { announce, announceEnd, own } from "./underway.js";

/** @typedef {import("./records.js").Message} Message */

const ANNOUNCE_MS = 100;
const CHECKPOINT_MS = 1000;

/** Why a conversation's last reply failed, where no message says so. @type {Map<string, string>} */
export const failures = new Map();

/**
 * Makes a function that runs `work` soon, once for all the calls in between.
 * @param {number} ms
 * @param {() => unknown} work
 */
function paced(ms, work) {
  let isDue = false;
  return () => {
    if (isDue) return;
    isDue = true;
    setTimeout(() => {
      isDue = false;
      work();
    }, ms);
  };
}

/**
 * @param {string} id The conversation's.
 * @param {Message} message The reply, as far as it is given.
 * @param {object} request
 * @param {string} [fallback] The message to show again if this reply comes to nothing.
 */
export async function reply(id, message, request, fallback) {
  const stopper = new AbortController();
  const given = message.content;
  const isOver = () => stopper.signal.aborted;
  const snapshot = () => {
    message.revision = (message.revision ?? 0) + 1;
    return { ...message };
  };

  const end = async (/** @type {unknown} */ error = undefined) => {
    if (isOver()) return;
    stopper.abort();
    own.delete(message.id);
    const isDropped = fallback && message.content === given && !message.reasoning;
    // A lost connection is no fault of the message, and is also how a reload looks from here.
    const isPassing = isDropped || (error instanceof Error && error.cause);
    if (error && isPassing) failures.set(id, messageOf(error));
    else if (error) message.error = messageOf(error);
    const shown = isDropped && header(id).shown === message.id && { shown: fallback };
    const last = isDropped ? tombstone(message) : snapshot();
    await change({ id, messages: [last], header: { updated: Date.now(), ...shown } });
    announceEnd(progress);
  };
  const progress = { conversation: id, message, stop: () => end() };
  const tell = paced(ANNOUNCE_MS, () => isOver() || announce(progress));
  // Probabilities are many times the size of the text, so they are saved only at the end.
  const checkpoint = paced(CHECKPOINT_MS, () => {
    if (isOver()) return;
    change({ id, messages: [{ ...snapshot(), tokens: undefined }], isCheckpoint: true });
  });

  failures.delete(id);
  own.set(message.id, progress);
  announce(progress);
  const { model } = message;
  change({ id, messages: [snapshot()], header: { model, shown: message.id, updated: Date.now() } });
  const reader = new ReplyReader(progress);
  try {
    for await (const line of lines("v1/chat/completions", request, stopper.signal)) {
      if (isOver()) return;
      reader.take(line);
      redrawPaced();
      tell();
      checkpoint();
    }
    if (message.ending !== "stopped") return end();
    throw new Error("The node stopped before the reply was complete.", { cause: "closed" });
  } catch (error) {
    end(error);
  }
}

watch((id) => {
  for (const { conversation, message, stop } of own.values()) {
    const isDeleted = header(id).deleted || heldBody(id)?.messages.get(message.id)?.deleted;
    if (conversation === id && isDeleted) stop();
  }
});

addEventListener("pagehide", () => {
  const stopped = [...own.values()];
  stopped.forEach(({ stop }) => stop());
  keepUnsaved();
  stopped.forEach(announceEnd);
});
