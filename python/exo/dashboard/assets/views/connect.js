// Settings to copy for each client. docs/clients.md has the same ones, with their reasons.

import { chatModels, resolved } from "../chat/models.js";
import { h } from "../dom.js";
import { count } from "../format.js";
import { codeBlock } from "../markdown/code.js";
import { setSetting, setting } from "../settings.js";
import { store } from "../store.js";
import { button, copyButton, destructive, select } from "../widgets.js";

/** @typedef {{ url: string, model: string, context: number, key: string }} Target */
/** @typedef {{ note: string, language: string, text: string }} Recipe */

const UNKNOWN_CONTEXT = 32768;
/** The instructions and tools of a coding agent take up to 12,000 tokens by themselves. */
const AGENT_CONTEXT = 32768;
const AGENTS = ["Claude Code", "Codex", "opencode"];
const LONGEST_REPLY = 8192;
const HELLO = [{ role: "user", content: "Hi" }];

const json = JSON.stringify;

/** @param {string} word */
function shell(word) {
  return /^[\w./:-]+$/.test(word) ? word : `'${word.replaceAll("'", `'\\''`)}'`;
}

/** @type {Record<string, (target: Target) => Recipe>} */
const CLIENTS = {
  "Claude Code": ({ url, model, context, key }) => ({
    note: "In a terminal:",
    language: "sh",
    text: `export ANTHROPIC_BASE_URL=${shell(url)}
export ANTHROPIC_AUTH_TOKEN="${key}"
export ANTHROPIC_MODEL=${shell(model)}
export ANTHROPIC_DEFAULT_HAIKU_MODEL=$ANTHROPIC_MODEL
export ANTHROPIC_DEFAULT_SONNET_MODEL=$ANTHROPIC_MODEL
export ANTHROPIC_DEFAULT_OPUS_MODEL=$ANTHROPIC_MODEL
export CLAUDE_CODE_MAX_CONTEXT_TOKENS=${context}
claude`,
  }),
  Codex: ({ url, model, context, key }) => ({
    note: "In ~/.codex/config.toml:",
    language: "toml",
    text: `model = ${json(model)}
model_provider = "exo"
model_context_window = ${context}

[model_providers.exo]
name = "exo"
base_url = ${json(`${url}/v1`)}${key.startsWith("$") ? '\nenv_key = "EXO_API_KEY"' : ""}`,
  }),
  opencode: ({ url, model, context, key }) => {
    const options = { baseURL: `${url}/v1`, apiKey: key.replace(/^\$(.*)/, "{env:$1}") };
    const limit = { context, output: Math.min(LONGEST_REPLY, Math.floor(context / 4)) };
    const exo = { npm: "@ai-sdk/openai-compatible", options, models: { [model]: { limit } } };
    const text = json({ model: `exo/${model}`, provider: { exo } }, null, 2);
    return { note: "In ~/.config/opencode/opencode.json:", language: "json", text };
  },
  "Open WebUI": ({ url }) => ({
    note: "In its admin settings, add an Ollama connection with this URL. It then lists the models that are downloaded.",
    language: "",
    text: url,
  }),
  Python: ({ url, model, key }) => ({
    note: "With the openai package:",
    language: "python",
    text: `${key.startsWith("$") ? "import os\n" : ""}from openai import OpenAI

client = OpenAI(base_url=${json(`${url}/v1`)}, api_key=${key.startsWith("$") ? 'os.environ["EXO_API_KEY"]' : json(key)})
reply = client.chat.completions.create(
    model=${json(model)},
    messages=[{"role": "user", "content": "Hi"}],
)
print(reply.choices[0].message.content)`,
  }),
  curl: ({ url, model, key }) => ({
    note: "In a terminal:",
    language: "sh",
    text: [
      `curl ${shell(`${url}/v1/chat/completions`)}`,
      ...(key.startsWith("$") ? [`-H "Authorization: Bearer ${key}"`] : []),
      `-d ${shell(json({ model, messages: HELLO }))}`,
    ].join(" \\\n  "),
  }),
};

const page = { client: "Claude Code", model: "" };

/** @type {import("../widgets.js").Removal} */
const FORGETTING = {
  text: "Forget the API key?",
  action: "Forget",
  details: ["This browser asks for it again. The node keeps it."],
  work: async () => setSetting("key", ""),
};

/**
 * A request may reach any instance, so the shortest of their contexts counts.
 * @param {string} model
 * @param {import("../cluster.js").Cluster} cluster
 * @returns {number}
 */
function contextOf(model, { instances }) {
  const launched = instances.flatMap(
    (it) => (it.model === model && it.listing?.context_length) || [],
  );
  if (launched.length) return Math.min(...launched);
  return store.models?.find(({ id }) => id === model)?.context_length || UNKNOWN_CONTEXT;
}

/** The key is copied, but never shown. */
function keyStep() {
  const [note, before, key] =
    page.client === "Open WebUI"
      ? ["Give the connection this node’s key:", "", setting("key")]
      : [
          "First set this node’s key, in the terminal that starts the client:",
          "export EXO_API_KEY=",
          shell(setting("key")),
        ];
  const line = h("code", {}, `${before}••••••••`);
  const props = { role: "group", "aria-label": "API key" };
  return [h("p", {}, note), h("div.card.row.apart.secret", props, line, copyButton(before + key))];
}

/** @param {import("../cluster.js").Cluster} cluster */
export function connectView(cluster) {
  const models = chatModels(cluster);
  const model = models.includes(page.model) ? page.model : (models[0] ?? "MODEL");
  const context = contextOf(resolved(model), cluster);
  const url = new URL(".", location.href).href.replace(/\/$/, "");
  const hasKey = Boolean(setting("key"));
  // The key itself stays off the screen, and out of the files that these are pasted into.
  const key = hasKey ? "$EXO_API_KEY" : "unused";
  const { note, language, text } = CLIENTS[page.client]({ url, model, context, key });
  const tabs = Object.keys(CLIENTS).map((name) =>
    button(name, () => (page.client = name), { "aria-pressed": page.client === name }),
  );
  const address = (/** @type {string} */ api, /** @type {string} */ base) =>
    h("tr", {}, h("th", { scope: "row" }, api), h("td", {}, h("code", {}, base)));
  return h(
    "div.page.narrow",
    {},
    h("h1.unseen", {}, "Connect"),
    h(
      "section.stack",
      {},
      h("h2", {}, "Settings for a client"),
      h("div.segments", { role: "group", "aria-label": "Client" }, tabs),
      models.length
        ? select("Model", models, model, (choice) => (page.model = choice))
        : h(
            "p.alert",
            {},
            h(
              "span",
              {},
              h("a", { href: "#/models" }, "Download a model"),
              ", and its name is filled in here.",
            ),
          ),
      AGENTS.includes(page.client) &&
        context < AGENT_CONTEXT &&
        h(
          "p.alert",
          {},
          `This model's context of ${count(context, "token")} is too small for ${page.client}.`,
        ),
      hasKey && keyStep(),
      h("p", {}, note),
      codeBlock(text, language),
      hasKey && h("div", {}, destructive("Forget the key here", "forget key", FORGETTING)),
    ),
    h(
      "section.stack",
      {},
      h("h2", {}, "Base URLs"),
      h(
        "div.card.flush",
        {},
        h(
          "table",
          {},
          h(
            "tbody",
            {},
            address("OpenAI", `${url}/v1`),
            address("Claude", url),
            address("Ollama", url),
          ),
        ),
      ),
      h(
        "p.muted",
        {},
        "For clients on other machines, start this node with ",
        h("code", {}, "--api-host 0.0.0.0"),
        " and an ",
        h("code", {}, "--api-key"),
        ".",
      ),
    ),
  );
}
