// The branch that is shown, and what can be done to each of its messages.

import { branchOff, deleteMessages, regenerate, show, treeOf } from "../../chat/actions.js";
import { header } from "../../chat/history.js";
import { failures } from "../../chat/reply.js";
import { wasRefused } from "../../chat/request.js";
import { repliesIn } from "../../chat/underway.js";
import { h } from "../../dom.js";
import { count } from "../../format.js";
import { ask, notify } from "../../store.js";
import { button, sentence } from "../../widgets.js";
import { focusComposer } from "../composer.js";
import { forgetParsedExcept, messageView } from "../message.js";
import { editor, startEditing } from "./editor.js";
import { heatmap } from "./heatmap.js";
import { copyIcon, iconButton } from "./icons.js";
import { followAgain } from "./scroll.js";

/** @typedef {import("../../chat/records.js").Message} Message */
/** @typedef {import("../../chat/tree.js").Tree} Tree */

/** The replies that are shown as heatmaps. @type {Set<string>} */
const heated = new Set();
/**
 * The messages at rest as last drawn, each with all that its view depends on. `patch` skips a view
 * that it has seen, which keeps typing quick in a long conversation.
 * @type {Map<string, { basis: string, view: import("../../dom.js").View }>}
 */
let drawn = new Map();

/**
 * @param {string} id
 * @param {Tree} tree
 * @param {Message} message
 */
function stepper(id, tree, message) {
  const versions = tree.versions(message);
  if (versions.length < 2) return null;
  const at = versions.findIndex((it) => it.id === message.id);
  // A button that is `disabled` would drop its focus.
  const step = (/** @type {"previous" | "next"} */ name, /** @type {string} */ label, to = 0) =>
    iconButton(name, label, () => versions[to] && show(id, versions[to]), {
      "aria-disabled": !versions[to],
    });
  return h(
    "span.versions.muted.small",
    { key: "versions" },
    step("previous", "Previous version", at - 1),
    `${at + 1}/${versions.length}`,
    step("next", "Next version", at + 1),
  );
}

/**
 * @param {string} id
 * @param {Message} message
 */
async function confirmDeletion(id, message) {
  const tree = await treeOf(id);
  const messages = tree.deletedWith(message);
  const more = messages.length - 1;
  const what =
    tree.versions(message).length > 1
      ? `this version${more ? `, and the ${count(more, "message")} after it` : ""}`
      : `this message${more ? `, and its ${more > 1 ? `${more} replies` : "reply"}` : ""}`;
  if (!(await ask(`Delete ${what}?`, "Delete"))) return;
  await deleteMessages(id, messages);
  focusComposer();
}

/**
 * @param {string} id
 * @param {Tree} tree
 * @param {string | undefined} model
 * @param {import("../../cluster.js").Status | undefined} status The model's.
 */
export function transcript(id, tree, model, status) {
  const path = tree.branch(header(id).shown);
  const replies = repliesIn(id);
  const isIdle = replies.length === 0;
  forgetParsedExcept(path);

  /** @type {(message: Message, start?: import("../../chat/records.js").Token[]) => void} */
  const again = (message, start) => {
    if (!model) return;
    regenerate(id, message, model, start).catch(notify);
    followAgain();
    focusComposer();
  };
  const before = drawn;
  drawn = new Map();
  const views = path.map((stored, index) => {
    const progress = replies.find((it) => it.message.id === stored.id);
    const message = progress?.message ?? stored;
    const isReply = message.role === "assistant";
    const isHeated = heated.has(message.id) && Boolean(message.tokens?.length);
    const isRefused = wasRefused(path, index);
    const editing = editor(id, message, model);
    const versions = tree.versions(stored).map((it) => it.id);
    const basis = [id, model, isIdle, isRefused, stored.revision, stored.parent, versions].join();
    const isAtRest = !progress && !editing && !isHeated;
    const known = before.get(message.id);
    if (isAtRest && known?.basis === basis) {
      drawn.set(message.id, known);
      return known.view;
    }

    const toggleHeat = () => heated.delete(message.id) || heated.add(message.id);
    // The new conversation has the same button in the same place, for a double click to hit.
    const branch = (/** @type {MouseEvent} */ { detail }) => detail < 2 && branchOff(id, message);
    const controls = [
      stepper(id, tree, stored),
      !progress && message.content && copyIcon(message.content),
      isIdle && iconButton("edit", "Edit", () => startEditing(message)),
      isIdle && isReply && model && iconButton("regenerate", "Regenerate", () => again(message)),
      message.tokens && iconButton("heatmap", "Heatmap", toggleHeat, { "aria-pressed": isHeated }),
      isIdle && isReply && iconButton("branch", "Branch off from here", branch),
      isIdle && iconButton("delete", "Delete", () => confirmDeletion(id, message)),
    ];
    const view = messageView(message, {
      progress,
      status,
      controls,
      isRefused,
      editor: editing,
      heatmap:
        isHeated &&
        heatmap(message, isIdle && model ? (start) => again(message, start) : undefined),
    });
    if (isAtRest) drawn.set(message.id, { basis, view });
    return view;
  });
  const [last, failure] = [path.at(-1), failures.get(id)];
  return [
    views,
    failure &&
      h("p.alert.bad", { key: "failure", role: "alert" }, h("span", {}, sentence(failure))),
    last?.role === "user" &&
      isIdle &&
      model &&
      h(
        "p",
        { key: "answer" },
        button("Get a reply", () => again(last)),
      ),
  ];
}
