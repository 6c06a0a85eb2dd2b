// What is stored, and what a change does to it. The copy in memory and the database both follow
// these rules, so that changes from two tabs, or one that is made twice, lose nothing.

/** @typedef {{ name: string, data: string }} Attachment `data` is a data URL. */
/** @typedef {[text: string, logprob: number]} Candidate */
/** @typedef {[text: string, logprob: number, likeliest: Candidate[]]} Token */
/**
 * @typedef {object} Message
 * @property {string} id
 * @property {string} parent The message that it follows; empty for a first one.
 * @property {number} order Greater than its parent's, and than any before it.
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {Attachment[]} [attachments]
 * @property {string} [reasoning]
 * @property {string} [model]
 * @property {string} [ending] The finish reason, `stopped` or `edited`.
 * @property {string} [error]
 * @property {{ tokens: number, tokensPerSecond: number, firstTokenMs: number }} [stats]
 * @property {Token[]} [tokens]
 * @property {number} [revision] Counts the saves of a reply as it grows.
 * @property {boolean} [deleted]
 */
/**
 * @typedef {object} Header All of a conversation but its messages and files.
 * @property {string} id
 * @property {string} title
 * @property {string} model
 * @property {number} updated
 * @property {string} shown A message on the branch that is shown.
 * @property {string} system
 * @property {Record<string, string>} sampling As typed.
 * @property {boolean} logprobs
 * @property {string} draft
 * @property {string} [fingerprint] Of the text in localStorage that it was last migrated from.
 * @property {boolean} [deleted]
 */
/** @typedef {{ messages: Map<string, Message>, unsent: Attachment[] }} Body */
/**
 * @typedef {object} Change
 * @property {string} id The conversation's.
 * @property {Partial<Header>} [header]
 * @property {Message[]} [messages]
 * @property {Attachment[]} [unsent] The draft's files.
 * @property {{ header: Partial<Header>, messages: Message[] }} [migrated]
 * @property {boolean} [deleted]
 * @property {boolean} [isCheckpoint] Of a reply under way, which other tabs follow without it.
 */

/** The id under which the next conversation keeps its draft and settings, until it starts. */
export const NEW = "";

export function newId() {
  // randomUUID exists only on HTTPS and localhost.
  return [...crypto.getRandomValues(new Uint32Array(2))].map((it) => it.toString(36)).join("");
}

/**
 * @param {string} id
 * @returns {Header}
 */
export function blankHeader(id) {
  const settings = { system: "", sampling: {}, logprobs: false };
  return { id, title: "", model: "", updated: 0, shown: "", draft: "", ...settings };
}

/** @returns {Body} */
export function blankBody() {
  return { messages: new Map(), unsent: [] };
}

const TITLE_CHARACTERS = 80;

/** @param {Pick<Message, "content" | "attachments">} first */
export function titleFrom({ content, attachments }) {
  const text = content.trim() || attachments?.[0]?.name || "Picture";
  const start = text.slice(0, 4 * TITLE_CHARACTERS).replace(/\s+/g, " ");
  return [...start].slice(0, TITLE_CHARACTERS).join("");
}

/**
 * What is left of a deleted message: its place, for those that follow it.
 * @param {Message} message
 * @returns {Message}
 */
export function tombstone({ id, parent, order, role }) {
  return { id, parent, order, role, content: "", deleted: true };
}

/** @param {Change} change */
export function messagesOf({ migrated, messages }) {
  return [...(migrated?.messages ?? []), ...(messages ?? [])];
}

/**
 * @param {Header | undefined} stored
 * @param {Change} change
 * @returns {Header}
 */
export function headerAfter(stored, { id, header, migrated, deleted }) {
  const old = stored ?? blankHeader(id);
  if (deleted || old.deleted) return { ...blankHeader(id), deleted: true };
  const isNews = migrated && migrated.header.fingerprint !== old.fingerprint;
  const taken = isNews && { ...migrated.header, ...(old.title && { title: old.title }) };
  return { ...old, ...taken, ...header };
}

/**
 * @param {Message | undefined} old
 * @param {Message} next
 */
export function messageAfter(old, next) {
  if (!old) return next;
  const isStale = !next.deleted && (next.revision ?? 0) < (old.revision ?? 0);
  return old.deleted || isStale ? old : next;
}

/**
 * @param {Body} body
 * @param {Change} change
 */
export function changeBody(body, change) {
  for (const it of messagesOf(change)) {
    body.messages.set(it.id, messageAfter(body.messages.get(it.id), it));
  }
  body.unsent = change.unsent ?? body.unsent;
}

/**
 * One change that does what two of the same conversation do in turn.
 * @param {Change | undefined} first
 * @param {Change} second
 * @returns {Change}
 */
export function combined(first, second) {
  if (!first) return second;
  const { id } = second;
  if (first.deleted || second.deleted) return { id, deleted: true };
  const body = blankBody();
  for (const { messages } of [first, second]) changeBody(body, { id, messages });
  return {
    id,
    header: { ...first.header, ...second.header },
    messages: [...body.messages.values()],
    unsent: second.unsent ?? first.unsent,
    migrated: second.migrated ?? first.migrated,
    isCheckpoint: first.isCheckpoint && second.isCheckpoint,
  };
}
