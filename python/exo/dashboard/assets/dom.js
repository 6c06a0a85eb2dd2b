// Describes the page as plain objects, and changes the document to match. Text only ever becomes
// a text node, so nothing that a model or a peer says can be markup.

/** @typedef {Record<string, any>} Props */
/** @typedef {{ tag: string, props: Props, children: (View | string)[] }} View */
/** @typedef {View | string | number | false | null | undefined | Children} Child */
/** @typedef {{ [index: number]: Child, length: number }} Children */

const SVG = "http://www.w3.org/2000/svg";
const MATHML = "http://www.w3.org/1998/Math/MathML";
/** The user changes these, so they are compared with the element and not with the last view. */
const LIVE = ["value", "checked"];

/** @type {WeakMap<Node, View>} */
const shown = new WeakMap();

/**
 * `name` is a tag and its classes, as in `div.card`. The `key` prop keeps an element, with its
 * focus, when its siblings change; `mounted` is called once it is in the document.
 * @param {string} name
 * @param {Props} props
 * @param {Child[]} children
 * @returns {View}
 */
export function h(name, props = {}, ...children) {
  const [tag, ...classes] = name.split(".");
  const all = [...classes, props.class].filter(Boolean).join(" ");
  return { tag, props: all ? { ...props, class: all } : props, children: flatten(children) };
}

/**
 * An absent child stays as empty text, so that those after it keep their places.
 * @param {any[]} children
 * @returns {(View | string)[]}
 */
function flatten(children) {
  const text = (/** @type {any} */ child) => (child === 0 || child ? String(child) : "");
  return children.flat(Infinity).map((child) => (child?.tag ? child : text(child)));
}

/**
 * @param {Element} parent
 * @param {Child[]} children
 */
export function patch(parent, children) {
  const views = flatten(children);
  const keyOf = (/** @type {Node} */ node) => shown.get(node)?.props.key;
  const old = [...parent.childNodes];
  const keyed = new Map(old.map((node) => [keyOf(node), node]));
  const unkeyed = old.filter((node) => keyOf(node) === undefined).values();
  const nodes = views.map((view) => {
    const key = typeof view === "string" ? undefined : view.props.key;
    const node = key === undefined ? unkeyed.next().value : keyed.get(key);
    keyed.delete(key);
    return update(node, view, parent);
  });
  // Removing first means that the rest need not move, which would take away their focus.
  const kept = new Set(nodes);
  old.filter((node) => !kept.has(node)).forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/**
 * @param {ChildNode | undefined} node
 * @param {View | string} view
 * @param {Element} parent
 * @returns {ChildNode}
 */
function update(node, view, parent) {
  if (typeof view === "string") {
    if (!(node instanceof Text)) return new Text(view);
    const { data } = node;
    if (view === data) return node;
    // Replacing only the end keeps a selection in a reply that is still growing.
    let same = 0;
    while (view[same] === data[same]) same++;
    node.replaceData(same, data.length, view.slice(same));
    return node;
  }
  const before = node instanceof Element && node.localName === view.tag && shown.get(node);
  const element = before ? node : create(view, parent);
  if (before === view) return element;
  shown.set(element, view);
  const old = before ? before.props : {};
  for (const name in { ...old, ...view.props }) {
    if (old[name] !== view.props[name]) set(element, name, view.props[name], old[name]);
  }
  patch(element, view.children);
  const control = /** @type {Props} */ (element);
  for (const name of LIVE) {
    if (name in view.props && control[name] !== view.props[name]) control[name] = view.props[name];
  }
  return element;
}

/**
 * @param {View} view
 * @param {Element} parent
 * @returns {Element}
 */
function create({ tag, props }, parent) {
  // A formula's text may hold HTML's elements, such as <b>.
  const inherited = parent.localName === "mtext" ? document.body.namespaceURI : parent.namespaceURI;
  const namespace = tag === "svg" ? SVG : tag === "math" ? MATHML : inherited;
  const element = document.createElementNS(namespace, tag);
  if (props.mounted) queueMicrotask(() => props.mounted(element));
  return element;
}

/**
 * @param {any} element
 * @param {string} name
 * @param {any} value
 * @param {any} old
 */
function set(element, name, value, old) {
  if (name === "key" || name === "mounted" || LIVE.includes(name)) return;
  if (name.startsWith("on")) {
    element[name] = value;
  } else if (name === "style") {
    for (const key in { ...old, ...value }) element.style.setProperty(key, value?.[key] ?? "");
  } else if (name.startsWith("aria-") ? value == null : value == null || value === false) {
    element.removeAttribute(name);
  } else {
    element.setAttribute(name, value === true && !name.startsWith("aria-") ? "" : value);
  }
}
