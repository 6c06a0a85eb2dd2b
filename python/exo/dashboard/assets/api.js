// Calls the node that served the page. Paths are relative, so a proxy may mount it anywhere.

import { setting } from "./settings.js";
import { redraw, store } from "./store.js";

/** Longer than the node's own deadline for a command. */
const DEADLINE_MS = 60_000;
/** For a call that the node may pass on to the Hub, which it tries three times for 30 s. */
export const HUB_WAIT = { ms: 120_000, party: "The Hub" };
/** A stream has a keep-alive every 10 s, once its status has come within 30. */
const SILENCE_MS = 60_000;

/** The node could not be reached, or fell silent. */
export class NoAnswer extends Error {}

/** The node answered, with an error. */
export class Refusal extends Error {
  /**
   * @param {string} message
   * @param {number} status
   */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** @param {string} key */
export function bearer(key) {
  // A header holds bytes, and the node compares them with the key's UTF-8.
  return `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
}

/**
 * @param {string} method
 * @param {string} path
 * @param {unknown} body
 * @param {AbortSignal} signal
 */
async function send(method, path, body, signal) {
  const key = setting("key");
  const response = await fetch(path, {
    method,
    signal,
    headers: key ? { Authorization: bearer(key) } : {},
    body: body === undefined || body instanceof FormData ? body : JSON.stringify(body),
  }).catch(unreachable);
  if (response.ok) return response;
  if (response.status === 401 && key === setting("key")) {
    Object.assign(store, { needsKey: true, refusedKey: key });
    redraw();
  }
  const { error } = await response.json().catch(() => ({}));
  const { status } = response;
  throw new Refusal(error?.message ?? error ?? `The node answered ${status}.`, status);
}

/**
 * @param {Error} cause
 * @returns {never}
 */
function unreachable(cause) {
  throw cause.name === "AbortError" ? cause : new NoAnswer("The node does not answer.", { cause });
}

/**
 * @param {string} method
 * @param {string} path
 * @param {unknown} [body]
 * @param {object} [options]
 * @param {number} [options.ms] The deadline.
 * @param {string} [options.party] Who is late if it passes while the node answers other calls.
 * @param {AbortSignal} [options.signal]
 * @returns {Promise<any>}
 */
export async function call(method, path, body, { ms = DEADLINE_MS, party, signal } = {}) {
  const deadline = AbortSignal.timeout(ms);
  try {
    const either = signal ? AbortSignal.any([deadline, signal]) : deadline;
    const response = await send(method, path, body, either);
    return await response.json().catch(unreachable);
  } catch (cause) {
    if (!deadline.aborted) throw cause;
    if (party && !store.offline) throw new Error(`${party} did not answer in ${ms / 1000} s.`);
    throw new NoAnswer("The node does not answer.", { cause });
  }
}

/** Deletes something, unless it has gone already. @param {string} path */
export async function remove(path) {
  try {
    await call("DELETE", path);
  } catch (error) {
    if (!(error instanceof Refusal && error.status === 404)) throw error;
  }
}

/**
 * A path with its variable parts escaped: route`instance/${id}`.
 * @param {TemplateStringsArray} fixed
 * @param {string[]} parts
 */
export function route(fixed, ...parts) {
  return String.raw(fixed, ...parts.map(encodeURIComponent));
}

/**
 * The lines of a streamed reply. Aborting `signal` hangs up, which stops the node's work.
 * @param {string} path
 * @param {unknown} body
 * @param {AbortSignal} signal
 * @returns {AsyncGenerator<string>}
 */
export async function* lines(path, body, signal) {
  const silence = new AbortController();
  const watch = () => setTimeout(() => silence.abort(new Error("silence")), SILENCE_MS);
  let timer = watch();
  try {
    const response = await send("POST", path, body, AbortSignal.any([signal, silence.signal]));
    const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    while (reader) {
      const { done, value } = await reader.read().catch(unreachable);
      if (done) return;
      clearTimeout(timer);
      timer = watch();
      // A picture is one line of many pieces, which must not all be searched again for each.
      const complete = value.split("\n");
      complete[0] = rest + complete[0];
      rest = complete.pop() ?? "";
      yield* complete;
    }
  } finally {
    clearTimeout(timer);
    silence.abort();
  }
}
