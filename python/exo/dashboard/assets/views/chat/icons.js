// Buttons that show a small drawing, and say their name to a screen reader and on hover.

import { h } from "../../dom.js";
import { button, copyButton } from "../../widgets.js";

/** Strokes on a square of 16. */
const PATHS = {
  attach: "M8 3v10M3 8h10",
  branch: "M4 2v12M4 10c0-4 8-1 8-7M9.5 5 12 2.5 14.5 5",
  close: "M4 4l8 8M12 4l-8 8",
  copy: "M6 6h7.5v7.5H6zM10 3.5v-1H2.5V10h1",
  delete: "M2.5 4.5h11M6 4.5v-2h4v2M4 4.5l.7 9h6.6l.7-9",
  edit: "M2.5 13.5l.7-3.2L11 2.5 13.5 5l-7.8 7.8zM9.3 4.2l2.5 2.5",
  file: "M3.5 2h6l3 3v9h-9zM6 8.5h4M6 11h4",
  heatmap: "M3 13.5v-4M6.3 13.5V3M9.7 13.5v-7M13 13.5v-2",
  history: "M2.5 4h11M2.5 8h11M2.5 12h7",
  next: "M6 3.5 10.5 8 6 12.5",
  previous: "M10 3.5 5.5 8l4.5 4.5",
  regenerate: "M13.2 9.5a5.4 5.4 0 1 1-.7-4.5M13 2v3.5H9.5",
  settings: "M2 5h12M2 11h12M10.5 3v4M5.5 9v4",
};

/** @param {keyof PATHS} name */
export function icon(name) {
  return h(
    "svg.glyph",
    { viewBox: "0 0 16 16", "aria-hidden": true },
    h("path", { d: PATHS[name] }),
  );
}

/**
 * @param {keyof PATHS} name
 * @param {string} label
 * @param {(event: any) => unknown} onclick
 * @param {import("../../dom.js").Props} props
 */
export function iconButton(name, label, onclick, props = {}) {
  const face = [icon(name), h("span.unseen", {}, label)];
  return button(face, onclick, { key: name, class: "quiet icon", title: label, ...props });
}

/** @param {string} text */
export function copyIcon(text) {
  return iconButton("copy", "Copy", copyButton(text).props.onclick);
}
