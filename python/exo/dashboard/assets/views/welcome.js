// A first visit's offer of one small model.

import { HUB_WAIT, call } from "../api.js";
import { availableModels } from "../cluster.js";
import { h } from "../dom.js";
import { bytes } from "../format.js";
import { store } from "../store.js";
import { action } from "../widgets.js";
import { openChat } from "./chat.js";

const STARTER = "HuggingFaceTB/SmolLM2-360M-Instruct";

async function finish() {
  await call("POST", "onboarding");
  store.onboarded = true;
}

async function start() {
  await call("POST", "place_instance", { model_id: STARTER }, HUB_WAIT);
  openChat(STARTER);
  await finish();
}

/** @param {import("../cluster.js").Cluster} cluster */
export function welcome(cluster) {
  const model = store.models?.find(({ id }) => id === STARTER);
  if (!model || store.onboarded || availableModels(cluster).length) return null;
  const size = bytes(model.storage_size_megabytes * 2 ** 20);
  return h(
    "section.card.welcome",
    {},
    h(
      "div.stack",
      {},
      h("h2", {}, "Try a small model first"),
      h(
        "p",
        {},
        `${model.base_model} is a ${size} download, and runs on any machine. Larger ones are under `,
        h("a", { href: "#/models" }, "Models"),
        ".",
      ),
    ),
    h(
      "div.row",
      {},
      action("Download and chat", `launch ${STARTER}`, start, { class: "primary" }),
      action("Not now", "skip", finish),
    ),
  );
}
