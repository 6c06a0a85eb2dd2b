// The frame around the views: navigation, theme, notices and dialogs.

import { h, patch } from "./dom.js";
import { count } from "./format.js";
import { follow } from "./live.js";
import { setSetting, setting } from "./settings.js";
import { onRedraw, redraw, store } from "./store.js";
import { chatView, followReply } from "./views/chat.js";
import { clusterView } from "./views/cluster.js";
import { connectView } from "./views/connect.js";
import { keyForm, questionDialog } from "./views/dialogs.js";
import { imagesView } from "./views/images.js";
import { modelsView } from "./views/models.js";
import { notices } from "./views/notices.js";
import { tracesView } from "./views/traces.js";
import { select } from "./widgets.js";

const PAGES = [
  { path: "cluster", title: "Cluster", view: clusterView },
  { path: "models", title: "Models", view: modelsView },
  { path: "chat", title: "Chat", view: chatView },
  { path: "images", title: "Images", view: imagesView },
  { path: "traces", title: "Traces", view: tracesView },
  { path: "connect", title: "Connect", view: connectView },
];

/** @param {string} current */
function header(current) {
  const links = PAGES.map(({ path, title }) =>
    h("a", { href: `#/${path}`, "aria-current": path === current ? "page" : null }, title),
  );
  const { cluster, offline } = store;
  const setTheme = (/** @type {string} */ theme) => setSetting("theme", theme);
  return h(
    "header.top",
    {},
    h("span.brand", {}, h("img", { src: "assets/icon.svg", alt: "" }), "exo"),
    h("nav", { "aria-label": "Pages" }, links),
    h(
      "div.corner",
      {},
      cluster && !offline && h("span.badge.good", {}, count(cluster.nodes.length, "node")),
      select("Theme", ["Auto", "Light", "Dark"], setting("theme") || "Auto", setTheme),
    ),
  );
}

function draw() {
  const [, path, argument] = location.hash.split("/");
  const page = PAGES.find((it) => it.path === path) ?? PAGES[0];
  const { cluster, offline, needsKey, question } = store;
  document.title = `${page.title} · exo`;
  document.documentElement.dataset.theme = setting("theme");
  patch(/** @type {Element} */ (document.getElementById("app")), [
    header(page.path),
    notices(),
    offline && h("p.offline", { role: "alert" }, `${offline} Trying again…`),
    h(
      "main",
      { key: needsKey ? "key" : page.path },
      needsKey ? keyForm() : cluster && page.view(cluster, argument),
    ),
    question && questionDialog(question),
  ]);
  followReply();
}

onRedraw(draw);
addEventListener("hashchange", redraw);
addEventListener("storage", redraw);
draw();
follow();
