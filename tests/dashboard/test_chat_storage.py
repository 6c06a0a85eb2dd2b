"""The Chat page loses nothing: to another tab, a reload, a failed save or an upgrade."""

import json
import random
from pathlib import Path

from playwright.sync_api import expect

from support.models import MODEL
from support.waiting import wait_for

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASED = {
    key: text
    for key, text in json.loads((FIXTURES / "9a1b0c4" / "browser.json").read_text()).items()
    if key.startswith("exo.conversation.")
}

#: `localStorage.room` is how many more messages can be written. Deleting a conversation makes room.
LIMITED = """
const { put, delete: remove } = IDBObjectStore.prototype;
IDBObjectStore.prototype.put = function (...given) {
  if (this.name === "messages" && localStorage.room && localStorage.room-- <= 0) {
    localStorage.room = 0;
    throw new DOMException("", "QuotaExceededError");
  }
  return put.apply(this, given);
};
IDBObjectStore.prototype.delete = function (key) {
  delete localStorage.room;
  return remove.call(this, key);
};
"""
PERSISTING = "navigator.storage = { persist: async () => (window.persisted = true) };"
FILL_LOCAL_STORAGE = """() => {
  for (let size = 1 << 22, n = 0; size; n++) {
    try { localStorage.setItem(n, "x".repeat(size)); } catch { size >>= 1; }
  }
}"""
GET_ITEM = "(key) => localStorage.getItem(key)"
SET_ITEM = "([key, text]) => localStorage.setItem(key, text)"


def released(*texts):
    """A conversation as release 9a1b0c4 stores it."""
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]
    return json.dumps({"version": 1, "model": MODEL, "updated": len(texts), "messages": messages})


def contents(tab):
    return sorted(message["content"] for _, message in tab.database()["stores"]["messages"])


def test_two_tabs_follow_one_reply_and_lose_nothing(chat):
    a = chat.open()
    assert a.page.evaluate("!isSecureContext && !navigator.locks && !crypto.randomUUID")
    go_on = chat.will_pause("Half", " and whole")
    a.send("One")
    expect(a.texts).to_have_text(["One", "Half"])
    a.database()
    b = chat.beside(a)
    expect(b.texts).to_have_text(["One", "Half"])
    expect(b.replies).to_have_attribute("aria-busy", "true")
    expect(b.replies).not_to_contain_text("stopped")
    b.send("Two")
    expect(a.box).to_have_value("Two")
    go_on()
    expect(b.button("Regenerate")).to_be_attached()

    chat.will_pause("Cut", " short")
    b.box.press("Enter")
    expect(a.texts).to_have_text(["One", "Half and whole", "Two", "Cut"])
    assert chat.said() == ["One", "Half and whole", "Two"]
    a.page.bring_to_front()
    a.button("Stop").click()
    for tab in (a, b):
        expect(tab.replies.last).to_contain_text("stopped")
        expect(tab.box).to_have_value("")
    assert contents(b) == ["Cut", "Half and whole", "One", "Two"]


def test_tabs_that_cannot_hear_each_other_keep_both_replies(chat):
    a = chat.open(script="BroadcastChannel.prototype.postMessage = () => {}")
    a.ask("One")
    a.database()
    b = chat.beside(a)
    expect(b.texts).to_have_count(2)
    a.ask("From A")
    b.ask("From B")
    a.database()
    assert contents(b) == ["From A", "From B", "One", "Reply 1", "Reply 2", "Reply 3"]
    b.page.reload()
    expect(b.questions.last.locator(".versions")).to_contain_text("/2")


def test_a_reply_whose_tab_has_died_is_stopped_where_it_was(chat):
    a = chat.open()
    chat.will_pause("Half", " more")
    a.send("One")
    expect(a.texts).to_have_text(["One", "Half"])
    b = chat.beside(a, f"{chat.url}/health")
    b.page.clock.install()
    b.page.goto(a.page.url)
    expect(b.replies).to_have_attribute("aria-busy", "true")
    wait_for(lambda: contents(a) == ["Half", "One"], "the reply to be saved as it grows")
    a.page.evaluate("() => { BroadcastChannel.prototype.postMessage = () => {}; }")
    b.page.clock.run_for(15_000)
    expect(b.replies).to_contain_text("stopped")
    expect(b.texts).to_have_text(["One", "Half"])


def test_a_conversation_deleted_during_a_reply_stays_deleted(chat):
    a = chat.open()
    chat.will_pause("Half", " more")
    a.send("Secret")
    expect(a.texts).to_have_text(["Secret", "Half"])
    b = chat.beside(a)
    with a.page.expect_event("requestfailed", lambda it: it.url.endswith("/chat/completions")):
        b.delete(b.button("Delete Secret"))
    b.page.close()
    expect(a.log).to_contain_text("That conversation was deleted.")
    assert "Secret" not in json.dumps(a.database())
    assert contents(a) == []
    a.page.reload()
    expect(a.log).to_contain_text("That conversation was deleted.")
    expect(a.titles).to_have_count(0)


def test_a_reload_keeps_the_reply_so_far_and_the_draft(chat):
    tab = chat.open()
    tab.box.fill("Not begun")
    tab.page.reload()
    expect(tab.box).to_have_value("Not begun")
    # As for anyone whose conversations had filled it.
    tab.page.evaluate(FILL_LOCAL_STORAGE)
    chat.will_pause("Half", " more")
    tab.send("One")
    expect(tab.texts).to_have_text(["One", "Half"])
    tab.choose_files("Attach files", {"notes.txt": b"text"})
    expect(tab.button("Remove notes.txt")).to_be_visible()
    tab.box.fill("Next")
    tab.page.reload()
    expect(tab.texts).to_have_text(["One", "Half"])
    expect(tab.replies).to_contain_text("stopped")
    expect(tab.log.get_by_role("alert")).to_have_count(0)
    expect(tab.box).to_have_value("Next")
    expect(tab.button("Remove notes.txt")).to_be_visible()
    tab.database()
    assert tab.page.evaluate("sessionStorage.length") == 0


def test_a_failed_save_is_said_and_tried_again(chat):
    tab = chat.open(script=LIMITED)
    tab.ask("Old")
    tab.new_chat()
    tab.database()
    tab.page.evaluate("localStorage.room = 0")
    tab.ask("New")
    expect(tab.storage_alert).to_contain_text("not saved. The browser's storage is full")
    _, rescued = tab.download(tab.button("Export", tab.storage_alert))
    assert [it["title"] for it in json.loads(rescued)["conversations"]] == ["New"]
    tab.page.reload()
    expect(tab.texts).to_have_text(["New", "Reply 2"])
    expect(tab.storage_alert).to_be_visible()
    tab.delete(tab.button("Delete Old"))
    expect(tab.storage_alert).to_be_hidden()
    assert contents(tab) == ["New", "Reply 2"]
    assert tab.page.evaluate("Object.keys(localStorage)") == []


def test_the_browser_asks_before_closing_loses_anything(chat):
    tab = chat.open(script=LIMITED + PERSISTING)
    tab.ask("One")
    assert tab.page.evaluate("window.persisted")
    tab.button("Edit", tab.questions).click()
    assert not tab.asks_before_closing()
    tab.page.get_by_label("New version").fill("Half typed")
    assert tab.asks_before_closing()
    tab.button("Cancel").click()

    tab.database()
    tab.page.evaluate("localStorage.room = 0")
    tab.ask("Two")
    expect(tab.storage_alert).to_be_visible()
    assert not tab.asks_before_closing()
    tab.page.reload()
    expect(tab.storage_alert).to_be_visible()
    # Now only sessionStorage has room, and it goes with the tab.
    tab.page.evaluate(FILL_LOCAL_STORAGE)
    tab.ask("Three")
    assert tab.asks_before_closing()
    other = chat.beside(tab)
    expect(other.texts).to_have_text(["One", "Reply 1", "Two", "Reply 2"])


def test_a_large_file_that_is_still_being_saved_keeps_the_page_open(chat):
    asked = chat.open().page.evaluate("""async () => {
      const { change } = await import("./assets/chat/history.js");
      const asks = () => !dispatchEvent(new Event("beforeunload", { cancelable: true }));
      const saved = change({ id: "", unsent: [{ name: "a", data: "data:," + "x".repeat(6e6) }] });
      const early = asks();
      await saved;
      return [early, asks()];
    }""")
    assert asked == [True, False]


def test_a_dropped_connection_is_made_again_and_a_later_version_is_left_alone(chat):
    tab = chat.open()
    tab.ask("One")
    tab.page.evaluate("""() => {
      const { transaction } = IDBDatabase.prototype;
      IDBDatabase.prototype.transaction = function (...given) {
        IDBDatabase.prototype.transaction = transaction;
        this.close();
        return transaction.apply(this, given);
      };
    }""")
    tab.ask("Two")
    before = tab.database()
    assert contents(tab) == ["One", "Reply 1", "Reply 2", "Two"]
    tab.page.evaluate("""() => new Promise((done) => {
      indexedDB.open("exo-chat", 2).onsuccess = ({ target }) => done(target.result.close());
    })""")
    tab.box.fill("Three")
    expect(tab.storage_alert).to_contain_text("A later version of exo")
    assert tab.database() == before | {"version": 2}


def test_without_indexeddb_old_conversations_open_and_the_chat_goes_on(chat):
    stored = {"exo.conversation.a": released("Old", "Yes")}
    tab = chat.open("chat/a", script="delete window.indexedDB", local_storage=stored)
    expect(tab.storage_alert).to_contain_text("forbidden or broken")
    tab.ask("More")
    tab.page.reload()
    expect(tab.texts).to_have_text(["Old", "Yes", "More", "Reply 1"])


def test_conversations_outgrow_five_megabytes(chat):
    tab = chat.open()
    data = "data:application/octet-stream;base64," + "QUJD" * 1_500_000
    attachments = [{"name": "large.txt", "data": data}]
    message = {"id": "m", "parent": "", "role": "user", "content": "", "attachments": attachments}
    tab.import_conversation("Large", [message])
    tab.page.reload()
    assert json.loads(tab.export_all())["conversations"][0]["messages"] == [message]


def test_an_interrupted_migration_is_finished_by_two_tabs_at_once(chat):
    unreadable = {
        "exo.conversation.0": "{",
        "exo.conversation.1": json.dumps({"version": 1, "messages": [None]}),
        "exo.conversation.2": json.dumps({"version": 2, "messages": []}),
        "exo.unsaved.x": json.dumps({"version": 2, "change": {"id": "x", "deleted": True}}),
    }
    stored = RELEASED | unreadable
    a = chat.open(script=LIMITED, local_storage=stored | {"room": "3"})
    expect(a.storage_alert).to_contain_text("storage is full")
    expect(a.titles).to_have_count(2)
    assert len(contents(a)) < 8

    a.page.goto(f"{chat.url}/health")
    a.page.evaluate("delete localStorage.room")
    b = chat.beside(a)
    for tab in (a, b):
        tab.page.evaluate("location.href = '/#/chat'")
    for tab in (a, b):
        expect(tab.titles).to_have_count(2)
        assert len(contents(tab)) == 8
    assert a.page.evaluate("({ ...localStorage })") == stored

    a.page.evaluate("localStorage.clear()")
    a.page.reload()
    for found in json.loads(a.export_all())["conversations"]:
        old = json.loads(RELEASED[f"exo.conversation.{found['id']}"])
        for message in found["messages"]:
            del message["id"], message["parent"]
            if "attachments" in message:
                message["pictures"] = [it["data"] for it in message.pop("attachments")]
        names = ("model", "updated", "messages")
        assert [found[name] for name in names] == [old[name] for name in names]


def test_what_a_tab_of_the_release_still_writes_is_taken_in(chat):
    key = "exo.conversation.a"
    tab = chat.open("chat/a", local_storage={key: released("One", "Yes")})
    old = chat.beside(tab, f"{chat.url}/health").page
    tab.page.bring_to_front()
    old.evaluate(SET_ITEM, [key, released("One", "Yes", "Two", "")])
    expect(tab.texts).to_have_text(["One", "Yes", "Two"])
    old.evaluate(SET_ITEM, [key, released("One", "Yes", "Two", "No")])
    expect(tab.texts).to_have_text(["One", "Yes", "Two", "No"])
    tab.ask("Three")
    tab.delete(tab.button("Delete", tab.replies.first))
    old.evaluate(SET_ITEM, [key, released("One", "Yes", "Two", "Regenerated")])
    expect(tab.texts).to_have_text(["One", "Two", "Regenerated"])
    tab.log.locator(".versions [aria-disabled=false]").click()
    tab.page.reload()
    expect(tab.texts).to_have_text(["One", "Two", "No", "Three", "Reply 1"])

    tab.delete(tab.button("Delete One"))
    wait_for(lambda: old.evaluate(GET_ITEM, key) is None, "the original to go")
    old.evaluate(SET_ITEM, [key, released("One", "Late")])
    wait_for(lambda: old.evaluate(GET_ITEM, key) is None, "the original to go")
    expect(tab.titles).to_have_count(0)
    assert contents(tab) == []


def test_version_1_of_the_database_the_journal_and_the_export_opens(chat):
    stored = json.loads((FIXTURES / "exo-chat-1" / "browser.json").read_text())
    exported = (FIXTURES / "exo-chat-1" / "export.json").read_text()
    tab = chat.open(None, local_storage=stored["localStorage"])
    tab.page.evaluate(
        """({ version, stores }) => new Promise((done) => {
          const request = indexedDB.open("exo-chat", version);
          request.onupgradeneeded = () => Object.entries(stores).forEach(([name, records]) => {
            const store = request.result.createObjectStore(name);
            records.forEach(([key, value]) => store.put(value, key));
          });
          request.onsuccess = () => done(request.result.close());
        })""",
        stored["indexedDB"],
    )
    tab.page.goto(f"{chat.url}/#/chat")
    expect(tab.box).to_have_value("Left in the journal")
    expect(tab.button("Remove unsent.txt")).to_be_visible()
    assert json.loads(tab.export_all()) == json.loads(exported)

    fresh = chat.open()
    fresh.choose_files("Import", {"export.json": exported.encode()})
    expect(fresh.list).to_contain_text("Imported 1 conversation.")
    assert json.loads(fresh.export_all()) == json.loads(exported)
    fresh.titles.click()
    expect(fresh.texts).to_have_text(["What is in these?", "A disc and notes"])
    expect(fresh.replies.locator(".versions")).to_contain_text("2/2")
    expect(fresh.button("Heatmap")).to_be_visible()
    expect(fresh.page.get_by_alt_text("Attached picture")).to_have_js_property("naturalWidth", 16)


REPLAY = """async (histories) => {
  const [{ blankBody, changeBody, combined }, { Tree }] = await Promise.all(
    ["records", "tree"].map((name) => import(`./assets/chat/${name}.js`)));
  return histories.map((orders) => orders.map((changes, index) => {
    const body = blankBody();
    for (const it of index % 2 ? [changes.reduce(combined)] : changes) changeBody(body, it);
    const tree = new Tree(body);
    const pathTo = (id) => tree.pathTo(id).map((it) => it.id);
    return tree.messages.map(({ id, content }) => [id, content, pathTo(id)]);
  }));
}"""


def test_changes_give_the_same_tree_in_any_order_combined_or_repeated(chat):
    rng = random.Random(1)
    histories, expected = [], []
    for _ in range(40):
        paths, saves, tree = {"": []}, [], []
        for order in range(rng.randint(1, 10)):
            name, parent, last = f"m{order}", rng.choice(list(paths)), rng.randint(1, 3)
            place = {"id": name, "parent": parent, "order": order, "role": "assistant"}
            saves += [place | {"content": "x" * n, "revision": n} for n in range(1, last + 1)]
            if rng.random() < 0.3:
                saves.append(place | {"content": "", "deleted": True})
                paths[name] = paths[parent]
            else:
                paths[name] = [*paths[parent], name]
                tree.append([name, "x" * last, paths[name]])
        changes = [{"id": "a", "messages": [it]} for it in saves + rng.choices(saves, k=3)]
        histories.append([rng.sample(changes, len(changes)) for _ in range(2)])
        expected.append([tree, tree])
    replay = f"(text) => ({REPLAY})(JSON.parse(text))"
    assert chat.open().page.evaluate(replay, json.dumps(histories)) == expected
