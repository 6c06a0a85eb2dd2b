// Small choices that outlive the page. A browser may forbid storage, and then they do not.

const PREFIX = "exo.v1.setting.";

/** @type {Map<string, string>} */
const unsaved = new Map();

/** @param {string} name */
export function setting(name) {
  try {
    return unsaved.get(name) ?? localStorage.getItem(PREFIX + name) ?? "";
  } catch {
    return "";
  }
}

/**
 * @param {string} name
 * @param {string} value Empty forgets it.
 */
export function setSetting(name, value) {
  try {
    if (value) localStorage.setItem(PREFIX + name, value);
    else localStorage.removeItem(PREFIX + name);
    unsaved.delete(name);
  } catch {
    unsaved.set(name, value);
  }
}
