"""Drives the dashboard's Chat page against a scripted node, as a user on another machine would."""

import json
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

from playwright.sync_api import expect

from support.scripted import STARTED, finished, script, token, until

#: The tests' browser resolves it to loopback. Unlike `localhost`, it is not a secure context.
FAR_HOST = "node.internal"
PHONE = {"viewport": {"width": 340, "height": 700}, "has_touch": True, "is_mobile": True}

#: Playwright's routes would do, but they slow every request of the page.
_REWRITE = """{
  const { fetch } = window;
  window.fetch = async (url, init) => {
    if (url === "v1/chat/completions") init.body = await rewritten(init.body);
    return fetch(url, init);
  };
}"""
_DUMP = """async () => {
  const result = (request) => new Promise((ok) => (request.onsuccess = () => ok(request.result)));
  await (await import("./assets/chat/outbox.js")).flush();
  const database = await result(indexedDB.open("exo-chat"));
  const stores = {};
  for (const name of database.objectStoreNames) {
    const store = database.transaction(name).objectStore(name);
    const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(result));
    stores[name] = keys.map((key, index) => [key, values[index]]);
  }
  database.close();
  return JSON.stringify({ version: database.version, stores });
}"""


class Tab:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_label("Message", exact=True)
        self.log = page.get_by_role("log")
        self.questions = page.get_by_role("article", name="You")
        self.replies = page.get_by_role("article", name="Reply")
        self.texts = self.log.locator(".said, .prose")
        self.list = page.get_by_role("navigation", name="Conversations")
        self.titles = self.list.locator("li a")
        self.notices = page.locator(".notices")
        self.storage_alert = page.locator(".talk > .alert")

    def button(self, name, within=None):
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def send(self, text):
        # A tab behind another draws about once a second.
        self.page.bring_to_front()
        self.box.fill(text)
        self.box.press("Control+Enter")

    def ask(self, text):
        """Sends, and waits for the reply's end."""
        self.send(text)
        expect(self.questions.last).to_contain_text(text[:100])
        expect(self.button("Regenerate", self.replies.last)).to_be_attached()

    def new_chat(self):
        self.page.get_by_role("link", name="New chat").click()
        expect(self.log).to_contain_text("anything")

    def delete(self, button, question=""):
        button.click()
        dialog = self.page.get_by_role("dialog")
        expect(dialog).to_contain_text(question)
        self.button("Delete", dialog).click()
        expect(dialog).to_be_hidden()

    def choose_files(self, button, files):
        with self.page.expect_file_chooser() as chooser:
            self.button(button).click()
        types = {".png": "image/png", ".csv": "application/vnd.ms-excel", ".ts": "video/mp2t"}
        chooser.value.set_files(
            [
                {"name": name, "mimeType": types.get(Path(name).suffix, ""), "buffer": contents}
                for name, contents in files.items()
            ]
        )

    def download(self, button):
        with self.page.expect_download() as download:
            button.click()
        return download.value.suggested_filename, download.value.path().read_text()

    def export_all(self, kind="JSON"):
        return self.download(self.button(kind, self.list))[1]

    def asks_before_closing(self):
        event = "new Event('beforeunload', { cancelable: true })"
        return not self.page.evaluate(f"dispatchEvent({event})")

    def import_conversation(self, title, messages):
        conversations = [{"id": "a", "title": title, "updated": 1, "messages": messages}]
        file = {"format": "exo-chat", "version": 1, "conversations": conversations}
        self.choose_files("Import", {"chat.json": json.dumps(file).encode()})
        expect(self.list).to_contain_text("Imported 1 conversation.")

    def database(self):
        """Every record, once this tab has tried to save its changes."""
        return json.loads(self.page.evaluate(_DUMP))


class Chat:
    """`requests` has what the pages sent. Each is answered with the next of `replies`, a list of
    events or None to pass it on as it is, and otherwise with `Reply N`."""

    def __init__(self, visit, node, folder):
        self.url = f"http://{FAR_HOST}:{urlsplit(node.url).port}"
        self.requests, self.replies = [], []
        self._visit, self._folder, self._gates = visit, folder, []

    def open(self, path="chat", *, script="", local_storage=None, **options):
        """A tab of a new browser. `script` runs in each of its pages first."""
        entries = [{"name": name, "value": value} for name, value in (local_storage or {}).items()]
        storage = {"origins": [{"origin": self.url, "localStorage": entries}]}
        # A page of the same origin that is not the dashboard.
        page = self._visit(
            SimpleNamespace(url=f"{self.url}/health?"), storage_state=storage, **options
        )
        page.context.expose_function("rewritten", self._rewritten)
        page.context.add_init_script(_REWRITE + script)
        if path is not None:
            page.goto(f"{self.url}/#/{path}")
        return Tab(page)

    def beside(self, tab, url=None):
        page = tab.page.context.new_page()
        page.goto(url or tab.page.url)
        return Tab(page)

    def will_pause(self, before, after):
        """The next reply waits between the two texts, until the function returned is called."""
        gate = self._folder / f"gate-{len(self._gates)}"
        self._gates.append(gate)
        self.replies.append([token(before), until(gate), token(after), finished()])
        return gate.touch

    def said(self):
        """The contents of the last request's messages."""
        return [message["content"] for message in self.requests[-1]["messages"]]

    def _rewritten(self, body):
        request = json.loads(body)
        self.requests.append(request)
        plain = [token(f"Reply {len(self.requests)}"), finished()]
        events = self.replies.pop(0) if self.replies else plain
        if events is None:
            return body
        messages = script(STARTED, *events)
        return json.dumps({"model": request["model"], "stream": True, "messages": messages})

    def close(self):
        for gate in self._gates:
            gate.touch()
