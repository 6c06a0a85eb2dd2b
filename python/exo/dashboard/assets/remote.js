// An answer from the node that a view shows, kept in step with what the view asks for.

import { NoAnswer } from "./api.js";
import { messageOf, redraw, store } from "./store.js";

/** How long an error stands before the question is put again. A refusal may have cost the Hub. */
const RETRY_MS = { outage: 1000, refusal: 15_000 };

/** @template T */
export class Remote {
  /** @type {T | undefined} */
  value;
  error = "";
  /** @type {unknown} */
  #subject;
  #basis = "";
  #dueAt = 0;
  #stopper = new AbortController();

  /**
   * Called on each drawing. It asks again after an error, so that none outlives its cause.
   * @param {unknown} subject What it is about. A change drops the value.
   * @param {(signal: AbortSignal) => Promise<T>} load
   * @param {object} [options]
   * @param {string} [options.basis] What else it depends on. The value stays until the next comes.
   * @param {(value: T) => number} [options.lifeMs] How long a value stays true.
   */
  follow(subject, load, { basis = "", lifeMs = () => Infinity } = {}) {
    if (subject !== this.#subject) this.forget();
    if (basis !== this.#basis) [this.error, this.#dueAt] = ["", 0];
    [this.#subject, this.#basis] = [subject, basis];
    if (!store.offline && performance.now() >= this.#dueAt) this.#ask(load, lifeMs);
    return this;
  }

  forget() {
    this.replace(undefined);
  }

  /** Shows this until the node has been asked again. @param {T | undefined} value */
  replace(value) {
    this.#stopper.abort();
    [this.value, this.error, this.#dueAt] = [value, "", 0];
  }

  /**
   * @param {(signal: AbortSignal) => Promise<T>} load
   * @param {(value: T) => number} lifeMs
   */
  async #ask(load, lifeMs) {
    // A browser has six connections to a host, and questions left hanging would use them up.
    this.#stopper.abort();
    const { signal } = (this.#stopper = new AbortController());
    this.#dueAt = Infinity;
    try {
      const value = await load(signal);
      if (signal.aborted) return;
      [this.value, this.error, this.#dueAt] = [value, "", performance.now() + lifeMs(value)];
    } catch (error) {
      if (signal.aborted) return;
      this.error = messageOf(error);
      this.#dueAt = performance.now() + RETRY_MS[error instanceof NoAnswer ? "outage" : "refusal"];
    }
    redraw();
  }
}
