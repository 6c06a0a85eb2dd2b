// A conversation's messages as a tree. Those that follow the same message are versions of each
// other, and those that followed a deleted one follow its parent.

/** @typedef {import("./records.js").Message} Message */

export class Tree {
  /** Oldest first, each with the parent that it has now. @type {Message[]} */
  messages = [];
  /** The `order` of the next message. */
  nextOrder = 0;
  /** For any message, itself or its nearest ancestor that is left. @type {Map<string, Message | undefined>} */
  #heirs = new Map();
  /** @type {Map<string, Message[]>} */
  #children = new Map();

  /** @param {import("./records.js").Body} body */
  constructor(body) {
    const all = [...body.messages.values()];
    all.sort((a, b) => a.order - b.order || (a.id < b.id ? -1 : 1));
    for (const stored of all) {
      const parent = this.#heirs.get(stored.parent);
      const message = { ...stored, parent: parent?.id ?? "" };
      this.nextOrder = stored.order + 1;
      this.#heirs.set(stored.id, stored.deleted ? parent : message);
      if (stored.deleted) continue;
      this.messages.push(message);
      this.#children.set(message.parent, [...this.children(message.parent), message]);
    }
  }

  /** @param {string} id */
  children(id) {
    return this.#children.get(id) ?? [];
  }

  /** The message itself is among them. @param {Message} message */
  versions(message) {
    return this.children(message.parent);
  }

  /** A message and all that follow it, oldest first; everything for the empty id. @param {string} id */
  subtree(id) {
    const inside = new Set([id]);
    return this.messages.filter(
      (it) => (it.id === id || inside.has(it.parent)) && inside.add(it.id),
    );
  }

  /** From the first message to this one. @param {string} id */
  pathTo(id) {
    const path = [];
    for (let it = this.#heirs.get(id); it; it = this.#heirs.get(it.parent)) path.push(it);
    return path.reverse();
  }

  /** The whole branch through a message, on to the newest that follows it. @param {string} id */
  branch(id) {
    return this.pathTo(this.subtree(this.#heirs.get(id)?.id ?? "").at(-1)?.id ?? "");
  }

  /**
   * What deleting a message deletes. A version takes its branch with it. An only message takes
   * just its replies, and the rest of the conversation closes up.
   * @param {Message} message
   */
  deletedWith(message) {
    if (this.versions(message).length > 1) return this.subtree(message.id);
    const following = message.role === "user" ? this.children(message.id) : [];
    return [message, ...following.filter(({ role }) => role === "assistant")];
  }
}
