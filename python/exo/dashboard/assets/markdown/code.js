// A block of code outside a reply. It is plain until the node has coloured it.

import { redraw } from "../store.js";
import { element, textOf } from "./elements.js";
import { render } from "./renderer.js";

const MAX_REMEMBERED = 64;

/** By their Markdown, oldest first. @type {Map<string, import("../dom.js").View | string>} */
const blocks = new Map();

/**
 * @param {string} text
 * @param {string} language
 */
export function codeBlock(text, language) {
  const markdown = `~~~~~~${language}\n${text}\n~~~~~~`;
  if (!blocks.has(markdown)) {
    if (blocks.size >= MAX_REMEMBERED) blocks.delete([...blocks.keys()][0]);
    blocks.set(markdown, element(["pre", { language }, [text]]));
    render(markdown, false).then((answer) => {
      const tree = answer?.rest[0];
      if (!tree || textOf(tree) !== text || !blocks.has(markdown)) return;
      blocks.set(markdown, element(tree));
      redraw();
    });
  }
  return blocks.get(markdown);
}
