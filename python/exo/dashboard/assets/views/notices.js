// What is said above every page. It takes room of its own, so that it covers no control.

import { h } from "../dom.js";
import { dismiss, store } from "../store.js";
import { button, sentence } from "../widgets.js";
import { lossNotice } from "./history.js";

export function notices() {
  const errors = store.notices.map((text) =>
    h(
      "div.alert.bad",
      { key: text },
      h("p", {}, sentence(text)),
      button("Dismiss", () => dismiss(text), { class: "quiet" }),
    ),
  );
  const { cluster, needsKey } = store;
  return h("div.notices", { role: "alert" }, errors, cluster && !needsKey && lossNotice(cluster));
}
