// Copies the formulas in a selection as their source. The browser would give each symbol a line.

/** @param {ClipboardEvent} event */
export function copyFormulasAsSource(event) {
  const selection = getSelection();
  if (!selection || selection.isCollapsed || !event.clipboardData) return;
  const range = selection.getRangeAt(0);
  const formulas = [...document.querySelectorAll(".formula[title]")].filter((it) =>
    range.intersectsNode(it),
  );
  if (formulas.length === 0) return;
  const [first, last] = [formulas[0], formulas[formulas.length - 1]];
  if (first.contains(range.startContainer)) range.setStartBefore(first);
  if (last.contains(range.endContainer)) range.setEndAfter(last);
  // A selection's text is what the page shows, so for a moment it shows the sources.
  for (const it of formulas) {
    it.classList.add("source");
    it.append(it.getAttribute("title") ?? "");
  }
  event.clipboardData.setData("text/plain", String(selection));
  event.preventDefault();
  for (const it of formulas) {
    it.classList.remove("source");
    it.lastChild?.remove();
  }
}
