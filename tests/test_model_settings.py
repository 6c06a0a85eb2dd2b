"""Aliases and models' settings, through every dialect, the command line and a cluster.

`fixtures/model-settings-1` has the storage that a node wrote, and what that node listed.
"""

import json
import shutil
import uuid
from pathlib import Path

import anthropic
import ollama
import pytest

import exo_rs
from support.models import MODEL, QUESTION, variant_of
from support.nodes import free_port, ok
from support.waiting import wait_for

ROUTE = "/v1/model-settings"
FIXTURE = Path(__file__).with_name("fixtures") / "model-settings-1"
MARIO = "You are Mario, a plumber. Réponds en un mot."
#: A model of the catalogue, which is not downloaded.
BUILT_IN = "mlx-community/Llama-3.2-1B-Instruct-4bit"


def put(node, name, **fields):
    return ok(node.http.put(f"{ROUTE}/{name}", json=fields))


def entry(name, model=MODEL, system=None, context_length=None, **sampling):
    fields = {"system": system, "sampling": sampling, "context_length": context_length}
    return {"name": name, "model": model} | fields


def stored(node):
    return node.get(ROUTE)["settings"]


def _tidied(node):
    yield node
    for left in stored(node):
        ok(node.http.delete(f"{ROUTE}/{left['name']}"))


@pytest.fixture
def node(scripted):
    yield from _tidied(scripted)


@pytest.fixture
def real(served):
    yield from _tidied(served)


def sent(node, model, **fields):
    """The request that reached the scripted runner."""
    reply = node.post("/v1/chat/completions", model=model, messages=QUESTION, **fields)
    return json.loads(reply["choices"][0]["message"]["content"])


def test_the_request_comes_first_then_the_alias_then_the_model(node):
    put(node, "smollm2-135m", system="Own", sampling={"temperature": 1, "top_p": 0.3, "top_k": 3})
    put(node, "mario", model="smollm2-135m", sampling={"temperature": 0.2, "top_p": 0.2})

    def chosen(model, **fields):
        request = sent(node, model, **fields)
        values = [request["sampling"][name] for name in ("temperature", "top_p", "top_k")]
        return request["model"], request["prompt"]["chat"]["default_system"], values

    assert chosen("mario", temperature=0) == (MODEL, "Own", [0, 0.2, 3])
    assert chosen(MODEL) == (MODEL, "Own", [1, 0.3, 3])
    put(node, "MARIO:latest", system=MARIO)
    assert chosen("mario") == (MODEL, MARIO, [1, 0.3, 3])
    assert node.get(f"{ROUTE}/mario") == entry("mario", system=MARIO)
    assert node.get(f"{ROUTE}/mario", effective=True)["sampling"]["top_k"] == 3
    put(node, MODEL)
    assert stored(node) == [entry("mario", system=MARIO)]


@pytest.mark.parametrize("name", ["gpt-4o", "GPT-4o:latest"])
def test_an_alias_works_in_every_dialect_and_replies_carry_it(node, name):
    put(node, "gpt-4o", model=MODEL, sampling={"min_p": 0.25})
    instances = node.state()["instances"].keys()
    llama = ollama.Client(node.url)
    claude = anthropic.Anthropic(base_url=node.url, api_key="unused", max_retries=0)
    with node.openai() as gpt, claude:
        replies = [
            (it := gpt.chat.completions.create(model=name, messages=QUESTION)).model,
            it.choices[0].message.content,
            (it := gpt.completions.create(model=name, prompt="Hi")).model,
            it.choices[0].text,
            (it := gpt.responses.create(model=name, input="Hi", store=False)).model,
            it.output_text,
            (it := claude.messages.create(model=name, messages=QUESTION, max_tokens=9)).model,
            it.content[0].text,
            (it := llama.chat(name, QUESTION)).model,
            it.message.content,
        ]
        assert gpt.models.retrieve(name).alias_of == MODEL
        assert claude.models.retrieve(name).id == "gpt-4o"
    assert set(replies[::2]) == {name}
    assert {json.loads(text)["sampling"]["min_p"] for text in replies[1::2]} == {0.25}
    assert node.post("/api/pull", model=name, stream=False) == {"status": "success"}
    assert MODEL in json.dumps(node.get("/instance/placement", model_id=name))
    assert node.state()["instances"].keys() == instances


def test_aliases_are_listed_with_their_models(node):
    put(node, "mario", model=MODEL)
    put(node, "luigi:7b", model=BUILT_IN)

    def aliases(**query):
        listed = node.get("/v1/models", **query)["data"]
        return {it["id"]: it["alias_of"] for it in listed if "alias_of" in it}

    assert aliases() == {"mario": MODEL, "luigi:7b": BUILT_IN}
    assert aliases(status="downloaded") == {"mario": MODEL}
    tags = {it.model: it for it in ollama.Client(node.url).list().models}
    assert tags["mario:latest"].details.parent_model == MODEL and "luigi:7b" not in tags
    assert tags["mario:latest"].digest != tags[MODEL].digest
    refused = node.http.post("/api/chat", json={"model": "luigi:7b", "messages": QUESTION})
    assert refused.status_code == 404 and f"exo pull {BUILT_IN}" in refused.text


def test_an_alias_of_an_alias_is_a_copy_and_so_makes_no_cycle(node):
    put(node, "mario", model=MODEL, system=MARIO)
    assert put(node, "luigi", model="mario") == entry("luigi", system=MARIO)
    looped = put(node, "mario", model="luigi", sampling={"top_k": -1})
    assert looped == entry("mario", system=MARIO, top_k=0)
    assert ok(node.http.delete(f"{ROUTE}/Mario:latest")) == looped
    assert sent(node, "luigi")["prompt"]["chat"]["default_system"] == MARIO
    assert node.http.delete(f"{ROUTE}/mario").status_code == 404
    assert node.http.get(f"{ROUTE}/{MODEL}").status_code == 404


@pytest.mark.parametrize(
    ("name", "fields", "status", "words"),
    [
        (BUILT_IN, {"model": MODEL}, 400, "a repository's id"),
        ("smollm2-135m", {"model": BUILT_IN}, 400, f"already stands for {MODEL}"),
        ("two words", {"model": MODEL}, 400, "only letters"),
        ("-x", {"model": MODEL}, 400, "must start"),
        (":latest", {"model": MODEL}, 400, "1 to 128"),
        ("x" * 129, {"model": MODEL}, 400, "1 to 128"),
        ("mario", {"model": "no-such-model"}, 404, "no-such-model"),
        ("mario", {"system": MARIO}, 404, "no model called mario"),
        ("mario", {"model": MODEL, "context_length": 512}, 400, f"set that on {MODEL}"),
        (MODEL, {"context_length": 8193}, 400, "at most 8192"),
        (MODEL, {"context_length": 0}, 400, "at least"),
        (MODEL, {"system": "é" * 32769}, 400, "the limit is 65536"),
        (MODEL, {"sampling": {"temperature": 3}}, 400, "between 0 and 2"),
        (MODEL, {"sampling": {"seed": 3}}, 422, "seed"),
        (MODEL, {"temperature": 1}, 422, "temperature"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_entry_is_refused_and_changes_nothing(node, name, fields, status, words):
    before = put(node, MODEL, system="Kept")
    refused = node.http.put(f"{ROUTE}/{name}", json=fields)
    assert (refused.status_code, words in refused.text) == (status, True), refused.text
    assert stored(node) == [before]


def test_ollama_creates_copies_shows_and_deletes(node):
    llama = ollama.Client(node.url)
    parameters = {"temperature": 0.25, "repeat_penalty": 1.5, "repeat_last_n": -1, "num_gpu": 9}
    parameters["num_ctx"] = 32768
    assert llama.create("mario", from_=MODEL, system=MARIO, parameters=parameters).status
    sampling = {"temperature": 0.25, "repetition_penalty": 1.5, "repetition_context_size": 0}
    assert llama.copy("mario:latest", "luigi").status == "success"
    steps = llama.create("peach:v2", from_="luigi", parameters={"temperature": 1}, stream=True)
    assert [step.status for step in steps] == ["success"]
    llama.create(MODEL, from_=MODEL, parameters={"num_ctx": 512})
    assert stored(node) == [
        entry(MODEL, context_length=512),
        entry("luigi", system=MARIO, **sampling),
        entry("mario", system=MARIO, **sampling),
        entry("peach:v2", system=MARIO, **sampling | {"temperature": 1}),
    ]

    shown = llama.show("mario")
    assert dict(line.split() for line in shown.parameters.splitlines()) == {
        "temperature": "0.25",
        "repeat_penalty": "1.5",
        "repeat_last_n": "-1",
        "num_ctx": "512",
    }
    assert shown.modelfile.startswith(f'FROM {MODEL}\nSYSTEM """{MARIO}"""\nPARAMETER temp')
    assert node.post("/api/show", model="mario")["system"] == MARIO

    llama.create("mario", from_="mario", parameters={"num_ctx": 512})
    with pytest.raises(ollama.ResponseError, match=f"exo set {MODEL} --context-length 513"):
        llama.create("mario", from_=MODEL, parameters={"num_ctx": 513})
    assert node.get(f"{ROUTE}/mario") == entry("mario", system=MARIO, **sampling)

    assert llama.delete("Mario:latest").status == "success"
    listed = {it.model for it in llama.list().models}
    assert {MODEL, "luigi:latest", "peach:v2"} <= listed and "mario:latest" not in listed
    for missing in (lambda: llama.delete("mario"), lambda: llama.copy("mario", "wario")):
        with pytest.raises(ollama.ResponseError) as refusal:
            missing()
        assert refusal.value.status_code == 404


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"template": "{{ .System }}"}, "template"),
        ({"quantize": "q4_K_M"}, "quantize"),
        ({"files": {"a.gguf": "sha256:0"}}, "files"),
        ({"messages": QUESTION}, "messages"),
        ({"parameters": {"stop": ["x"]}}, "stop"),
        ({"parameters": {"seed": 42}}, "seed"),
        ({"parameters": {"mirostat": 1}}, "mirostat"),
        ({"from_": None}, "from"),
    ],
)
def test_ollamas_create_refuses_what_it_would_not_honour(node, fields, word):
    with pytest.raises(ollama.ResponseError, match=word) as refusal:
        ollama.Client(node.url).create("mario", **{"from_": MODEL} | fields)
    assert (refusal.value.status_code, stored(node)) == (400, [])


def test_the_system_prompt_goes_to_a_chat_that_has_none(real):
    def tokens(model, *messages):
        return real.post("/tokenize", model=model, messages=[*messages, *QUESTION])["tokens"]

    own = [{"role": role, "content": "Be brief."} for role in ("system", "developer")]
    plain, with_own = tokens(MODEL), tokens(MODEL, own[0])
    expected = tokens(MODEL, {"role": "system", "content": MARIO})
    put(real, "mario", model=MODEL, system=MARIO)
    assert tokens("mario") == expected != plain == tokens(MODEL)
    assert [tokens("mario", message) for message in own] == [with_own, with_own]

    question = QUESTION[0]["content"]
    counted = real.post("/v1/messages/count_tokens", model="mario", messages=QUESTION)
    assert counted["input_tokens"] == len(expected)
    first = real.post("/v1/responses", model="mario", input=question, max_output_tokens=1)
    assert first["usage"]["input_tokens"] == len(expected)
    again = {"previous_response_id": first["id"], "input": "Why?"}
    by_alias = real.post("/v1/responses/input_tokens", model="mario", **again)
    spelt_out = real.post("/v1/responses/input_tokens", model=MODEL, instructions=MARIO, **again)
    assert by_alias == spelt_out

    # A context has the system prompt already.
    llama, options = ollama.Client(real.url), {"num_predict": 1}
    context = llama.generate("mario", question, options=options).context
    assert context[:-1] == expected
    context = llama.generate("mario", "Why?", context=context, options=options).context
    assert real.post("/detokenize", model="mario", tokens=context)["prompt"].count(MARIO) == 1

    faulty = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    refused = real.http.post("/v1/chat/completions", json={"model": "mario", "messages": faulty})
    assert "messages[0].content[0]" in refused.text
    for public in (real.http.get("/state").text, real.http.get("/events").text, real.output()):
        assert "plumber" not in public


def test_set_changes_only_what_is_named_and_show_tells_it(node):
    def run(*words):
        done = node.command(*words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("set", "smollm2-135m", "--context-length", "512", "--top-k", "5")
    run("set", "mario", "--from", "smollm2-135m", "--system", "Hi\x1b[2J\n[b]", "--min-p", "0.1")
    run("set", "mario", "--presence-penalty", "-0.5", "--unset", "min-p")
    mario = entry("mario", system="Hi\x1b[2J\n[b]", presence_penalty=-0.5)
    assert stored(node) == [entry(MODEL, context_length=512, top_k=5), mario]

    facts = json.loads(run("show", "mario", "--json"))
    assert (facts["name"], facts["model"], facts["aliases"]) == ("mario", MODEL, ["mario"])
    assert (facts["context_length"], facts["max_context_length"]) == (512, 8192)
    assert facts["settings"]["sampling"] == {"top_k": 5, "presence_penalty": -0.5}
    assert [(it["node_id"], it["status"]) for it in facts["files"]] == [(node.id, "downloaded")]
    assert [it["nodes"] for it in facts["instances"]] == [[node.id]]
    assert facts["estimate"]["model_id"] == MODEL
    shown = run("show", "mario")
    assert "512 tokens, of the 8192" in shown and "[b]" in shown and "\x1b" not in shown

    assert json.loads(run("run", "mario", "Hi"))["sampling"]["presence_penalty"] == -0.5
    assert json.loads(run("set", "mario", "--unset", "all", "--json")) == entry("mario")
    assert "--from MODEL" in node.command("set", "luigi", "--top-k", "1").stderr
    assert node.command("set", "mario").returncode == 2
    assert "keeps its context" in run("set", MODEL, "--unset", "all")


def test_show_gives_the_revision_of_a_copy_with_no_node_up(cluster):
    node = cluster.prepare()
    folder = FIXTURE.with_name("9a1b0c4") / "home" / "models" / "acme--Tiny"
    copied = shutil.copytree(folder, node.home / "models" / folder.name)
    revision = json.loads((folder / ".exo-manifest.json").read_text())["revision"]
    shown = node.command("show", "acme/Tiny")
    lines = dict(line.split(None, 1) for line in shown.stdout.splitlines())
    assert lines["files"].endswith(f"revision {revision[:12]}, in {copied}"), shown
    assert ": downloaded, " in lines["files"] and lines["instances"] == "none"
    assert lines["fits"].startswith("yes, on 1 node, at about ")


def test_settings_outlive_their_node_and_reach_one_that_joins_later(cluster, model_dir, tmp_path):
    folder = variant_of(model_dir, tmp_path / "models", "plumber")
    first = cluster.prepare("--no-worker", models=folder.parent)
    made = first.command("set", "mario", "--from", "plumber", "--system", MARIO)
    assert made.returncode == 0, made.stderr
    first.start()
    put(first, BUILT_IN, context_length=512)
    put(first, "plumber", system="Own")
    expected = [entry(BUILT_IN, BUILT_IN, context_length=512), entry("plumber", "plumber", "Own")]
    expected.append(entry("mario", "plumber", MARIO))
    assert stored(first) == expected

    # Its id is a short name of this node's model, which the alias must not slip to.
    other = variant_of(model_dir, tmp_path / "others", "acme/Plumber-2")
    second = cluster.start("--no-worker", models=other.parent)
    wait_for(lambda: stored(second) == expected, "the settings to arrive")
    assert second.get(f"/v1/models/{BUILT_IN}")["context_length"] == 512
    gone = second.http.post("/v1/chat/completions", json={"model": "mario", "messages": QUESTION})
    assert gone.status_code == 404 and "mario is an alias of plumber" in gone.text
    assert "mario" not in [it["id"] for it in second.get("/v1/models")["data"]]

    put(second, "plumber")
    assert ollama.Client(second.url).delete("mario").status == "success"
    wait_for(lambda: stored(first) == expected[:1], "the deletions to arrive")
    assert first.get("/v1/models/plumber")["id"] == "plumber"


async def test_a_node_opens_the_first_format_and_has_methods_for_it(tmp_path):
    shutil.copy(FIXTURE / "storage.json", tmp_path)
    network = {"zenoh_port": free_port(), "discovery_port": free_port(), "interfaces": ["lo"]}
    options = {"namespace": uuid.uuid4().hex, "offline": True, "worker": False} | network
    async with await exo_rs.Node.start(home=tmp_path, **options) as node:
        assert node.model_settings() == json.loads((FIXTURE / "settings.json").read_text())
        card = await node.resolve_model("mario")
        assert (card["modelId"], card["contextLimit"]) == (BUILT_IN, 4096)

        made = await node.set_model_settings("luigi", model=BUILT_IN, sampling={"top_k": 1})
        assert made == entry("luigi", BUILT_IN, top_k=1) == await node.get_model_settings("luigi")
        with pytest.raises(exo_rs.InvalidRequestError, match="seed"):
            await node.set_model_settings("luigi", sampling={"seed": 1})
        assert await node.delete_model_settings("luigi") == made
        with pytest.raises(exo_rs.NotFoundError):
            await node.get_model_settings("luigi")
