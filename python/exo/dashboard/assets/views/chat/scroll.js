// Where the conversation is scrolled to.

/** A reader who has scrolled further than this from the end is left where they are. */
const FOLLOW_PIXELS = 40;

/** @type {Element | null} */
let shownLog = null;
let follows = true;
let scrolledTo = 0;
let sought = "";

export function followAgain() {
  [follows, scrolledTo, sought] = [true, 0, ""];
}

/** Scrolls to a message once it has been drawn. @param {string} messageId */
export function reveal(messageId) {
  sought = messageId;
}

/** Keeps the end of the conversation in sight. Called after each drawing. */
export function followReply() {
  const log = document.querySelector(".log");
  if (log !== shownLog) [shownLog, follows, scrolledTo] = [log, true, 0];
  if (!log) return;
  const found = sought && log.querySelector(`[data-id="${CSS.escape(sought)}"]`);
  if (found) {
    found.scrollIntoView({ block: "start" });
    [follows, sought] = [false, ""];
  }
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  follows = isAtEnd || (follows && log.scrollTop >= scrolledTo);
  if (follows) log.scrollTop = log.scrollHeight;
  scrolledTo = log.scrollTop;
}
