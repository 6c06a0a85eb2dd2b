"""GGUF models' tokenizers, and how nodes find, name, download and share their files."""

import io
from pathlib import Path

import pytest
import sentencepiece
from gguf import GGMLQuantizationType as Type

import exo_rs
from models.cases import SMALL
from support import gguf_files, tiny
from support.models import QUESTION
from support.nodes import ok, variant
from support.waiting import wait_for

REPO = "acme/Tiny-GGUF"
PROMPT = tiny.tokens(9)
GREEDY = {"max_tokens": 6, "temperature": 0}
TEXTS = [
    "It's 2048 tokens:  we'll   see.\n\n\tdef f(x): return x**2  ",
    "naïve 漢字 🙂 ١٢٣ Ⅷ",
    " leading, and trailing ",
]
#: All that a file needs beside its tokenizer, for that to load.
LLAMA_KEYS = {
    "llama.block_count": 1,
    "llama.context_length": 64,
    "llama.embedding_length": 64,
    "llama.feed_forward_length": 64,
    "llama.attention.head_count": 2,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
}


def tokenizer_with(keys, tmp_path):
    return exo_rs.Tokenizer.load(
        gguf_files.save(tmp_path / "t.gguf", "llama", LLAMA_KEYS | keys, {})
    )


def test_a_byte_level_tokenizer_and_its_template_equal_the_publishers(model_dir, tmp_path):
    ours = tokenizer_with(gguf_files.tokenizer_keys(model_dir, "smollm"), tmp_path)
    theirs = exo_rs.Tokenizer.load(model_dir)
    assert ours.render(QUESTION) == theirs.render(QUESTION)
    for text in [*TEXTS, theirs.render(QUESTION), Path(__file__).read_text()]:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.decode(ours.encode(text)) == text
    assert ours.stop_tokens == ours.encode("<|endoftext|><|im_end|>")


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["aB", "'", "S", "1234"]),
        ("smollm", ["aB", "'", "S", "1", "2", "3", "4"]),
        ("llama-bpe", ["aB", "'S", "123", "4"]),
        ("dbrx", ["aB", "'S", "123", "4"]),
        ("refact", ["aB", "'", "S", "1", "2", "3", "4"]),
        ("qwen2", ["aB", "'S", "1", "2", "3", "4"]),
        ("qwen35", ["aB", "'S", "1", "2", "3", "4"]),
        ("gpt-4o", ["a", "B'S", "123", "4"]),
        ("kimi-k2", ["a", "B'S", "123", "4"]),
        ("tekken", ["a", "B", "'S", "1", "2", "3", "4"]),
        ("deepseek-v3", ["aB", "'S", "123", "4"]),
    ],
)
def test_each_rule_cuts_its_own_words(pre, expected, tmp_path):
    """Every part of the text is a token, so the tokens are the words."""
    text = "".join(expected)
    parts = [text[start:end] for end in range(len(text) + 1) for start in range(end)]
    merges = [f"{part[:cut]} {part[cut:]}" for part in parts for cut in range(1, len(part))]
    keys = {"model": "gpt2", "pre": pre, "tokens": parts, "merges": merges}
    tokenizer = tokenizer_with({f"tokenizer.ggml.{key}": keys[key] for key in keys}, tmp_path)
    assert [parts[token] for token in tokenizer.encode(text)] == expected


def test_a_sentencepiece_tokenizer_equals_the_librarys(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(Path(__file__).read_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(theirs.vocab_size())
    kinds = [2, 3, 3, *(6 if theirs.is_byte(token) else 1 for token in ids[3:])]
    keys = {
        "model": "llama",
        "tokens": [theirs.id_to_piece(token) for token in ids],
        "scores": [theirs.get_score(token) for token in ids],
        "token_type": kinds,
    }
    ours = tokenizer_with({f"tokenizer.ggml.{key}": keys[key] for key in keys}, tmp_path)
    for text in [*TEXTS, "\u2603 is unseen", Path(gguf_files.__file__).read_text()]:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text
    assert ours.stop_tokens == [theirs.eos_id()]


def listed(tmp_path, model, tokens, general=None, **keys):
    """A tokenizer from its tokens' types, and a function that gives a text's tokens."""
    keys |= {"model": model, "tokens": list(tokens), "token_type": list(tokens.values())}
    keys = {f"tokenizer.ggml.{key}": keys[key] for key in keys} | (general or {})
    made = tokenizer_with(keys, tmp_path)
    return made, lambda text: [
        list(tokens)[it] for it in made.encode(text, add_special_tokens=True)
    ]


def test_word_pieces_are_lowercased_unless_the_file_says_otherwise(tmp_path):
    tokens = dict.fromkeys(["[UNK]", "[CLS]", "[SEP]"], 3)
    tokens |= dict.fromkeys(["▁cafe", "▁Café", "▁s", "s", "▁!"], 1)
    ids = {"unknown_token_id": 0, "cls_token_id": 1, "seperator_token_id": 2}
    _, cut = listed(tmp_path, "bert", tokens, **ids)
    assert cut("Cafés s! x") == ["[CLS]", "▁cafe", "s", "▁s", "▁!", "[UNK]", "[SEP]"]
    _, cut = listed(tmp_path, "bert", tokens, **ids, **{"normalizer.lowercase": False})
    assert cut("Cafés") == ["[CLS]", "▁Café", "s", "[SEP]"]


def test_gemma4_goes_by_its_merges_and_stops_for_a_tools_result(tmp_path):
    tokens = {"<eos>": 3, "<bos>": 3, "<turn|>": 3, "<|tool_response>": 4, "<0x21>": 6}
    tokens |= dict.fromkeys(["▁", "a", "b", "▁a", "ab"], 1)
    made, cut = listed(tmp_path, "gemma4", tokens, merges=["a b", "▁ a"], bos_token_id=1)
    assert cut("a ab a!") == ["<bos>", "a", "▁", "ab", "▁a", "<0x21>"]
    assert made.decode(made.encode(" ab!")) == " ab!"
    assert made.stop_tokens == [0, 2, 3]


def test_phi3_drops_the_white_space_after_its_markers(tmp_path):
    tokens = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|user|>": 3, "<0x0A>": 6, "▁": 1, "a": 1, "▁a": 1}
    _, cut = listed(tmp_path, "llama", tokens)
    assert cut("<|user|>\na") == ["<s>", "<|user|>", "▁", "<0x0A>", "a"]
    _, cut = listed(tmp_path, "llama", tokens, {"general.name": "Phi 3.5 Mini"})
    assert cut("<|user|>\na") == ["<s>", "<|user|>", "▁a"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """As Unsloth lays one out, where LM Studio would keep it, with the first file of each tag."""
    root = tmp_path_factory.mktemp("gguf")
    folder = tiny.write(root / "source", SMALL | {"model_type": "llama"})
    repo = root / "models" / REPO
    files = {
        "Q8_0": gguf_files.write(folder, repo / "Q8_0/tiny-Q8_0.gguf", Type.Q8_0, shards=2),
        "UD-Q4_0": gguf_files.write(folder, repo / "tiny-UD-Q4_0.gguf", Type.Q5_1),
        "Q4_0": gguf_files.write(
            folder, repo / "tiny-Q4_0.gguf", Type.Q4_0, keys={"general.file_type": 2}
        ),
    }
    gguf_files.write(folder, repo / "tiny-F32.gguf", keys={"tokenizer.ggml.pre": "viking"})
    (repo / "mmproj-F32.gguf").write_bytes(b"GGUF")
    (repo / "config.json").write_text('{"model_type": "llama"}')
    return repo, files


def completion(node, model):
    return node.post("/v1/completions", model=model, prompt=PROMPT, **GREEDY)["choices"][0]["text"]


def expected_of(path):
    return "".join(piece.text for piece in exo_rs.Model.load(path).complete(PROMPT, **GREEDY))


def downloaded(node):
    entries = map(variant, node.state()["downloads"].get(node.id, []))
    shards = (fields["shardMetadata"] for tag, fields in entries if tag == "DownloadCompleted")
    return {variant(shard)[1]["modelCard"]["modelId"] for shard in shards}


def test_a_folder_of_files_is_served_in_place_and_copied_to_a_peer(cluster, repository):
    repo, files = repository
    holder, other = cluster.start(models=repo.parent.parent), cluster.start()
    cluster.wait_until_joined([holder, other])
    wait_for(lambda: downloaded(holder) == {f"{REPO}:{tag}" for tag in files}, "the models")
    model = f"{REPO}:Q8_0"
    other.place(model, min_nodes=2)
    assert completion(other, model) == expected_of(files["Q8_0"])
    copy = other.home / "models/acme--Tiny-GGUF+Q8_0"
    assert (copy / files["Q8_0"].name).read_bytes() == files["Q8_0"].read_bytes()
    for node in (holder, other):
        wait_for(lambda node=node: model in downloaded(node), "the copy")
        info = node.get("/tokenizer_info", model=model)
        assert (info["chat_template"], info["eos_token"]) == (tiny.TEMPLATE, "<end>")
    details = {it["name"]: it["details"] for it in holder.get("/api/tags")["models"]}
    assert {details[f"{REPO}:{tag}"]["format"] for tag in files} == {"gguf"}
    assert details[f"{REPO}:Q4_0"]["quantization_level"] == "Q4_0"
    refused = holder.http.delete(f"/download/{holder.id}/{REPO}:Q4_0")
    assert refused.status_code == 400 and "only reads" in refused.text


def test_a_tag_downloads_only_its_files_from_the_hub(cluster, hub, repository):
    hub.models[REPO], files = repository
    node = cluster.start(hub=hub.url)
    for name, cause in {
        REPO: "several GGUF models; name one as OWNER/NAME:TAG, where TAG is F32 or Q4_0 or Q8_0",
        f"{REPO}:Q2_K": "no GGUF file for Q2_K",
        f"{REPO}:F32": "pre-tokenizer, viking",
    }.items():
        assert cause in node.http.post("/place_instance", json={"model_id": name}).text
    assert hub.bytes_sent("tiny-F32.gguf") < (hub.models[REPO] / "tiny-F32.gguf").stat().st_size
    for tag in ("Q8_0", "Q4_0"):
        node.place(f"{REPO}:{tag}")
        assert completion(node, f"{REPO}:{tag}") == expected_of(files[tag])
    assert not hub.bytes_sent(files["UD-Q4_0"].name) and not hub.bytes_sent("mmproj-F32.gguf")

    copy = node.home / "models/acme--Tiny-GGUF+Q4_0" / files["Q4_0"].name
    copy.write_bytes(copy.read_bytes()[:-100])
    pulled = node.command("pull", f"{REPO}:q4_0")
    assert pulled.returncode == 0, pulled.stderr
    assert copy.read_bytes() == files["Q4_0"].read_bytes()
    ok(node.http.delete(f"/download/{node.id}/{REPO}:Q4_0"))
    assert not copy.parent.exists()
