// Where the conversation is scrolled to.

/** A reader who has scrolled further than this from the end is left where they are. */
const FOLLOW_PIXELS = 40;
const PIXELS_ABOVE_FOUND = 12;

/** @type {Element | null} */
let shownLog = null;
let follows = true;
let scrolledTo = 0;
let sought = "";
/** Held in place until the reader scrolls, since the replies above it are rendered later. @type {HTMLElement | null} */
let found = null;

export function followAgain() {
  [follows, scrolledTo, sought, found] = [true, 0, "", null];
}

/** Scrolls to a message once it has been drawn. @param {string} messageId */
export function reveal(messageId) {
  sought = messageId;
}

/** Keeps the end of the conversation in sight, or a message that was sought. Called after each drawing. */
export function followReply() {
  const log = document.querySelector(".log");
  if (log !== shownLog) [shownLog, follows, scrolledTo, found] = [log, true, 0, null];
  if (!log) return;
  const isAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_PIXELS;
  // A conversation that gets shorter also moves back, but then to its end.
  const hasGoneBack = log.scrollTop < scrolledTo && !isAtEnd;
  if (hasGoneBack || log.scrollTop > scrolledTo || !found?.isConnected) found = null;
  const drawn = sought && log.querySelector(`[data-id="${CSS.escape(sought)}"]`);
  if (drawn instanceof HTMLElement) [found, sought] = [drawn, ""];
  follows = !found && (isAtEnd || (follows && !hasGoneBack));
  if (found) log.scrollTop = found.offsetTop - PIXELS_ABOVE_FOUND;
  else if (follows) log.scrollTop = log.scrollHeight;
  scrolledTo = log.scrollTop;
  // The browser's own scroll anchoring would pass for the reader.
  log.classList.toggle("held", follows || Boolean(found));
}
