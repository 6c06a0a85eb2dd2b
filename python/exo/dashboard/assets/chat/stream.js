// Reads the lines of a streamed chat completion into a message.

/** @typedef {import("./records.js").Token} Token */
/** @typedef {{ bytes: number[], logprob: number, top_logprobs: Scored[] }} Scored */

const STRICT = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true });

/** A token that is part of a character is spelled as its bytes. @param {Scored} token */
function spelling({ bytes }) {
  try {
    return STRICT.decode(new Uint8Array(bytes));
  } catch {
    return bytes.map((it) => `<0x${it.toString(16).toUpperCase().padStart(2, "0")}>`).join("");
  }
}

/** Four decimals show a probability to 0.01%, in half the room. @param {Scored} token */
function rounded({ logprob }) {
  return Number(logprob.toFixed(4));
}

export class ReplyReader {
  #progress;
  #began = performance.now();
  /** @type {number | undefined} */
  #firstAt;
  #pieces = 0;
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  /** The least likely token of a character that is not whole yet. @type {Scored | undefined} */
  #partial;

  /** @param {import("./underway.js").Progress} progress */
  constructor(progress) {
    this.#progress = progress;
  }

  /** Throws the node's error, if the line is one. @param {string} line */
  take(line) {
    const [, kind, text] = /^(data:|: \w+) (\{.*)/s.exec(line) ?? [];
    const data = text && JSON.parse(text);
    const { message } = this.#progress;
    if (kind === ": prefill_progress") {
      this.#progress.prefill = data.PrefillProgressChunk;
    } else if (kind === ": generation_stats") {
      this.#setStats(data.generation_tokens, data.generation_tps);
    } else if (data?.error) {
      throw new Error(data.error.message);
    } else if (kind === "data:") {
      const [{ delta, finish_reason, logprobs }] = data.choices;
      message.ending = finish_reason ?? message.ending;
      for (const scored of logprobs?.content ?? []) this.#addToken(scored);
      if (!delta.content && !delta.reasoning_content) return;
      message.content += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      // Until the node's own figures come, a piece counts as a token, which it nearly always is.
      const now = performance.now();
      this.#firstAt ??= now;
      const tokensPerSecond = (this.#pieces * 1000) / Math.max(now - this.#firstAt, 1);
      this.#setStats(++this.#pieces, tokensPerSecond);
    }
  }

  /**
   * @param {number} tokens
   * @param {number} tokensPerSecond
   */
  #setStats(tokens, tokensPerSecond) {
    const firstTokenMs = (this.#firstAt ?? this.#began) - this.#began;
    this.#progress.message.stats = { tokens, tokensPerSecond, firstTokenMs };
  }

  /** A character that spans tokens is kept as one, scored as the least likely. @param {Scored} scored */
  #addToken(scored) {
    const least = this.#partial && this.#partial.logprob < scored.logprob ? this.#partial : scored;
    const text = this.#decoder.decode(new Uint8Array(scored.bytes), { stream: true });
    this.#partial = !text && scored.bytes.length ? least : undefined;
    if (!text) return;
    /** @type {Token} */
    const token = [
      text,
      rounded(least),
      least.top_logprobs.map((it) => [spelling(it), rounded(it)]),
    ];
    (this.#progress.message.tokens ??= []).push(token);
  }
}
