// Conversations to and from files.

import { bytes, shortName } from "../format.js";
import { messageOf } from "../store.js";
import { change, exists, header, wholeBody } from "./history.js";
import { Tree } from "./tree.js";
import { readConversation } from "./validate.js";

/** @typedef {import("./records.js").Header} Header */
/** @typedef {import("./records.js").Message} Message */

const FORMAT = "exo-chat";
const VERSION = 1;
/** A browser's longest string is a little more. */
const MAX_IMPORT_BYTES = 500 * 2 ** 20;
const MAX_NAME_CHARACTERS = 50;
const DOWNLOAD_MS = 60_000;

/**
 * Every version of every message, with its files.
 * @param {Header} about
 * @param {Tree} tree
 */
function asJson({ id, title, model, updated, shown, system, sampling, logprobs }, tree) {
  const messages = tree.messages.map((it) => ({ ...it, order: undefined, revision: undefined }));
  const last = tree.branch(shown).at(-1)?.id ?? "";
  const fields = { id, title, model, updated, shown: last, system, sampling, logprobs };
  return JSON.stringify({ ...fields, messages });
}

/** @param {string} text */
function quoted(text) {
  return text.trim().replace(/^/gm, "> ");
}

/** @param {Message} message */
function messageMarkdown({ role, model, attachments = [], reasoning, content, error }) {
  // A reply that was cut off in a block of code would take the rest of the file into it.
  const isInCode = (content.match(/^ {0,3}```/gm)?.length ?? 0) % 2 === 1;
  return [
    `## ${role === "user" ? "You" : shortName(model || "Assistant")}`,
    ...attachments.map(({ name }) => `Attached: ${name || "a picture"}`),
    reasoning?.trim() && quoted(reasoning),
    isInCode ? `${content}\n\`\`\`` : content,
    error && `Failed: ${error}`,
  ];
}

/**
 * The branch that is shown, for reading.
 * @param {Header} about
 * @param {Tree} tree
 */
function asMarkdown({ title, system, shown }, tree) {
  const opening = [`# ${title || "Untitled"}`, system.trim() && `## System\n\n${system}`];
  const blocks = [...opening, ...tree.branch(shown).flatMap(messageMarkdown)];
  return `${blocks.filter(Boolean).join("\n\n")}\n`;
}

const KINDS = {
  json: {
    write: asJson,
    type: "application/json",
    frame: [`{"format":"${FORMAT}","version":${VERSION},"conversations":[\n`, ",\n", "\n]}\n"],
  },
  md: { write: asMarkdown, type: "text/markdown", frame: ["", "\n---\n\n", ""] },
};

/**
 * @param {Header[]} all
 * @param {keyof KINDS} extension
 */
export async function exportFile(all, extension) {
  const { write, type, frame } = KINDS[extension];
  const [start, between, end] = frame;
  // A blob for each, since all of them may be more than a string can hold.
  const parts = [];
  for (const about of all) {
    const text = write(about, new Tree(await wholeBody(about.id)));
    parts.push(new Blob([parts.length ? between : "", text]));
  }
  const words = (all.length === 1 && all[0].title.match(/[\p{L}\p{M}\p{N}]+/gu)) || ["exo chats"];
  const name = [...words.join(" ")].slice(0, MAX_NAME_CHARACTERS).join("").trim();
  const href = URL.createObjectURL(new Blob([start, ...parts, end], { type }));
  Object.assign(document.createElement("a"), { href, download: `${name}.${extension}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
}

/** @param {File} file */
async function readExport(file) {
  if (file.size > MAX_IMPORT_BYTES) throw new Error(`it is over ${bytes(MAX_IMPORT_BYTES)}`);
  const text = await file.text();
  let found;
  try {
    found = JSON.parse(text);
  } catch {
    throw new Error("it is not JSON, or not all of it is there");
  }
  if (found?.format !== FORMAT) throw new Error("it is not an export of exo's conversations");
  if (found.version !== VERSION) throw new Error("it is from a later version of exo");
  if (!Array.isArray(found.conversations)) throw new Error("conversations must be a list");
  const all = /** @type {unknown[]} */ (found.conversations);
  return all.map((it, index) => readConversation(it, `conversations[${index}]`));
}

/**
 * An id that is free, or nothing if a conversation here has all these messages. One that differs
 * is never changed, so the file's becomes a copy.
 * @param {string} wanted
 * @param {Message[]} messages
 */
async function placeFor(wanted, messages) {
  for (let copy = 1; ; copy++) {
    const id = copy === 1 ? wanted : `${wanted}-${copy}`;
    if (header(id).deleted) continue;
    if (!exists(id)) return id;
    const here = (await wholeBody(id)).messages;
    const isHere = (/** @type {Message} */ it) =>
      here.get(it.id)?.content === it.content && !here.get(it.id)?.deleted;
    if (messages.every(isHere)) return undefined;
  }
}

/** Takes nothing from a file with a fault. @param {File} file */
export async function importFile(file) {
  const all = await readExport(file).catch((error) => {
    throw new Error(`“${file.name}” cannot be imported: ${messageOf(error)}.`);
  });
  let added = 0;
  for (const { header: about, messages } of all) {
    const id = await placeFor(about.id, messages);
    if (id === undefined) continue;
    await change({ id, header: { ...about, id }, messages });
    added++;
  }
  return { added, known: all.length - added };
}
