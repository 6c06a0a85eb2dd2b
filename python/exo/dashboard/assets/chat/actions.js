// What the user can do to a conversation. Nothing is changed in place: an edit or a second reply
// is a new version, beside the old one.

import { notify } from "../store.js";
import { isPictureFile, readAttachment } from "./attachments.js";
import { change, create, header, opened } from "./history.js";
import { takesPictures } from "./models.js";
import { NEW, blankHeader, newId, titleFrom, tombstone } from "./records.js";
import { forgetReleased } from "./released.js";
import { failures, reply } from "./reply.js";
import { requestMessages, requestOptions } from "./request.js";
import { Tree } from "./tree.js";
import { isAnswering } from "./underway.js";

/** @typedef {import("./records.js").Message} Message */
/** @typedef {Pick<Message, "content" | "attachments">} Said */

/** Files are read in turn, and a message waits for them. */
let attaching = Promise.resolve();

/** @param {string} id */
export async function treeOf(id) {
  return new Tree(await opened(id));
}

/** @param {string} id */
export function goTo(id) {
  location.hash = id === NEW ? "#/chat" : `#/chat/${id}`;
}

/**
 * @param {string} id
 * @param {Partial<import("./records.js").Header>} fields
 */
export function update(id, fields) {
  return change({ id, header: fields });
}

/**
 * @param {string} id
 * @param {Pick<Message, "id">} message
 */
export function show(id, message) {
  failures.delete(id);
  update(id, { shown: message.id });
}

/**
 * Changes to another branch only if the one that is shown lacks the message.
 * @param {string} id
 * @param {string} messageId
 */
export async function bringIntoBranch(id, messageId) {
  const path = (await treeOf(id)).branch(header(id).shown);
  if (!path.some((it) => it.id === messageId)) show(id, { id: messageId });
}

/**
 * @param {string} id
 * @param {File[]} files
 * @param {string} model
 */
export function attach(id, files, model) {
  const add = async (/** @type {File} */ file) => {
    if (isPictureFile(file) && !takesPictures(model)) {
      throw new Error("This model takes no pictures. Search Models for “vision”.");
    }
    const attachment = await readAttachment(file, (await opened(id)).unsent);
    change({ id, unsent: [...(await opened(id)).unsent, attachment] });
  };
  for (const file of files) attaching = attaching.then(() => add(file)).catch(notify);
  return attaching;
}

/**
 * Asks for a reply to the last message of `path`.
 * @param {string} id
 * @param {Message[]} path
 * @param {number} order
 * @param {ReturnType<typeof requestOptions>} options
 * @param {{ start?: import("./records.js").Token[], fallback?: string }} [again]
 */
function answer(id, path, order, options, { start, fallback } = {}) {
  const { model } = options;
  const place = { id: newId(), parent: path.at(-1)?.id ?? "", order };
  const given = { content: start?.map(([text]) => text).join("") ?? "", tokens: start };
  /** @type {Message} */
  const message = {
    ...place,
    role: "assistant",
    ...given,
    reasoning: "",
    model,
    ending: "stopped",
  };
  const messages = requestMessages(header(id).system, [...path, message], model);
  // Otherwise the node would continue an earlier reply whose question has been deleted.
  const turn = !message.content && path.at(-1)?.role !== "user" && { add_generation_prompt: true };
  reply(id, message, { ...options, ...turn, messages }, fallback);
}

/**
 * @param {string} id
 * @param {Message[]} before
 * @param {number} order
 * @param {Said} said
 * @param {ReturnType<typeof requestOptions>} options
 */
function question(id, before, order, { content, attachments }, options) {
  /** @type {Message} */
  const message = { id: newId(), parent: before.at(-1)?.id ?? "", order, role: "user", content };
  if (attachments?.length) message.attachments = attachments;
  change({ id, messages: [message] });
  answer(id, [...before, message], order + 1, options);
}

/**
 * Sends the draft, unless it is empty or a reply is under way. Resolves to whether it did.
 * @param {string} id
 * @param {string} model
 */
export async function send(id, model) {
  await attaching;
  const body = await opened(id);
  const { draft, title, system, sampling, logprobs, shown } = header(id);
  const said = { content: draft.replace(/^\s*\n/, "").trimEnd(), attachments: body.unsent };
  if (isAnswering(id) || !(said.content || said.attachments.length)) return false;
  const options = requestOptions(header(id), model);
  const tree = new Tree(body);
  const target = id === NEW ? newId() : id;
  if (id === NEW) create({ id: target, header: { system, sampling, logprobs } });
  if (!title) update(target, { title: titleFrom(said) });
  question(target, tree.branch(shown), tree.nextOrder, said, options);
  change({ id, header: id === NEW ? blankHeader(NEW) : { draft: "" }, unsent: [] });
  if (id === NEW) goTo(target);
  return true;
}

/**
 * Writes another version of a reply, or a first reply to the user's message.
 * @param {string} id
 * @param {Message} message
 * @param {string} model
 * @param {import("./records.js").Token[]} [start] The tokens that the new version begins with.
 */
export async function regenerate(id, message, model, start) {
  const tree = await treeOf(id);
  if (isAnswering(id)) return;
  const options = requestOptions(header(id), model);
  if (message.role === "user") return answer(id, tree.pathTo(message.id), tree.nextOrder, options);
  const isEmpty = !message.content && !message.reasoning && !tree.children(message.id).length;
  if (isEmpty) change({ id, messages: [tombstone(message)] });
  const fallback = isEmpty ? undefined : tree.branch(header(id).shown).at(-1)?.id;
  answer(id, tree.pathTo(message.parent), tree.nextOrder, options, { start, fallback });
}

/**
 * Adds a version of a message. The user's gets a reply. Resolves to whether it was added.
 * @param {string} id
 * @param {Message} message
 * @param {Said} said
 * @param {string | undefined} model
 */
export async function edit(id, message, said, model) {
  const tree = await treeOf(id);
  if (isAnswering(id)) throw new Error("A reply is being written. Stop it, or wait for it.");
  if (!said.content.trim() && !said.attachments?.length) return false;
  const { role, parent } = message;
  if (role === "user" && model) {
    question(id, tree.pathTo(parent), tree.nextOrder, said, requestOptions(header(id), model));
    return true;
  }
  const kept = role === "assistant" && {
    model: message.model,
    reasoning: message.reasoning,
    ending: "edited",
  };
  const version = { id: newId(), parent, order: tree.nextOrder, role, ...said, ...kept };
  change({ id, messages: [version], header: { updated: Date.now() } });
  show(id, version);
  return true;
}

/**
 * @param {string} id
 * @param {Message[]} messages
 */
export async function deleteMessages(id, messages) {
  failures.delete(id);
  change({ id, messages: messages.map(tombstone) });
  // A title that quotes a deleted message goes with it.
  if (!messages.some((it) => titleFrom(it) === header(id).title)) return;
  const [first] = (await treeOf(id)).branch(header(id).shown);
  update(id, { title: first ? titleFrom(first) : "" });
}

/**
 * Starts a conversation with the same settings, and the messages up to this one.
 * @param {string} id
 * @param {Message} message
 */
export async function branchOff(id, message) {
  const messages = (await treeOf(id)).pathTo(message.id);
  const { title, model, system, sampling, logprobs } = header(id);
  const copy = { title: `${title} (branch)`, model, system, sampling, logprobs };
  const target = newId();
  create({ id: target, header: { ...copy, updated: Date.now() }, messages });
  goTo(target);
}

/** @param {string} id */
export function deleteConversation(id) {
  change({ id, deleted: true });
  forgetReleased(id);
  failures.delete(id);
}
