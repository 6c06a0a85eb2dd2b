"""Rerankers in this process: a real cross-encoder, tiny ones, and a tiny Qwen3."""

import json

import mlx.core as mx
import numpy as np
import pytest
from tokenizers import Tokenizer

import exo_rs
from models import encoders
from models.cases import CASES
from support import msmarco, tiny
from support.models import variant_of
from support.msmarco import DOCUMENTS, LONG_QUERY, QUERY

both_paths = pytest.mark.parametrize("kernels", ["on", "off"])
#: On logits that span 20. Our kernels round an encoder's weights to 16 bits.
TOLERANCE = {"off": 1e-3, "on": 0.02}


def logits(model, query, documents, **options):
    """In the documents' order."""
    ranked = model.rerank(query, documents, raw_scores=True, **options)
    return np.array([score for _, score in sorted(ranked)])


@pytest.fixture(scope="module")
def model(msmarco_dir):
    return exo_rs.Model.load(msmarco_dir)


@both_paths
def test_ms_marco_matches_transformers(msmarco_dir, kernels):
    model = exo_rs.Model.load(msmarco_dir, kernels=kernels)
    found = logits(model, QUERY, DOCUMENTS[:5])
    assert np.abs(found - msmarco.LOGITS[QUERY][:5]).max() < TOLERANCE[kernels]


@pytest.mark.parametrize("query", [QUERY, LONG_QUERY], ids=["short", "long"])
def test_pairs_are_cut_as_transformers_cuts_them(model, query):
    assert np.abs(logits(model, query, DOCUMENTS) - msmarco.LOGITS[query]).max() < TOLERANCE["on"]


def test_the_best_come_first_with_the_sigmoids_of_their_logits(model):
    raw = logits(model, QUERY, DOCUMENTS[:5])
    ranked = model.rerank(QUERY, DOCUMENTS[:5])
    assert [index for index, _ in ranked] == list(np.argsort(-raw))
    assert [score for _, score in ranked] == pytest.approx(1 / (1 + np.exp(np.sort(-raw))))
    assert model.rerank(QUERY, DOCUMENTS[:5], top_n=2) == ranked[:2]
    assert [index for index, _ in model.rerank(QUERY, ["Same."] * 3)] == [0, 1, 2]


def test_a_score_does_not_depend_on_its_batch(model):
    alone = [logits(model, QUERY, [text])[0] for text in DOCUMENTS[:5]]
    assert list(logits(model, QUERY, DOCUMENTS[:5] * 8)) == alone * 8


def test_a_long_pair_is_cut_or_refused(model):
    with pytest.raises(exo_rs.ExoError, match=r"document 1 have 513 tokens.* 512 tokens"):
        model.rerank("word", ["short", "word " * 509], truncate=False)
    fitting = model.rerank("word", ["word " * 508], truncate=False)
    assert model.rerank("word", ["word " * 2_000_000]) == fitting
    start = model.rerank(QUERY, [DOCUMENTS[-1]], max_tokens_per_doc=4, truncate=False)
    assert start == model.rerank(QUERY, ["District 0 of Berlin"])


def test_a_bare_vocabulary_gives_the_same_token_types(model, msmarco_dir, tmp_path):
    copy = variant_of(msmarco_dir, tmp_path, "me/copy")
    (copy / "tokenizer.json").unlink()
    assert exo_rs.Model.load(copy).rerank(QUERY, DOCUMENTS[:2]) == model.rerank(
        QUERY, DOCUMENTS[:2]
    )


def test_each_kind_of_model_refuses_the_others_work(model, minilm_dir, tmp_path):
    with pytest.raises(exo_rs.InvalidRequestError, match=r"not an embedding model.*Model\.rerank"):
        model.embed(["Hi"])
    with pytest.raises(exo_rs.InvalidRequestError, match=r"does not generate text.*a reranker"):
        model.complete("Hi")
    with pytest.raises(exo_rs.InvalidRequestError, match="takes no instruction"):
        model.rerank(QUERY, ["Hi"], instruction="Find the number")
    for other in (minilm_dir, tiny.write(tmp_path / "qwen", CASES["qwen3"].config)):
        with pytest.raises(exo_rs.InvalidRequestError, match=f"not a reranker.*{msmarco.MODEL}"):
            exo_rs.Model.load(other).rerank(QUERY, ["Hi"])


@pytest.mark.parametrize(("labels", "count"), [(None, 2), (dict.fromkeys("012", "a"), 3)])
def test_a_classifier_with_several_labels_is_refused(msmarco_dir, tmp_path, labels, count):
    copy = variant_of(msmarco_dir, tmp_path, "me/copy")
    tiny.reconfigure(copy, {"id2label": labels})
    with pytest.raises(exo_rs.ExoError, match=f"with {count} labels"):
        exo_rs.Model.load(copy)


@both_paths
@pytest.mark.parametrize("name", encoders.RERANKERS)
def test_tiny_cross_encoders_match_transformers(tmp_path, name, kernels):
    model = exo_rs.Model.load(encoders.write(tmp_path / name, name), kernels=kernels)
    found, expected = logits(model, encoders.QUERY, encoders.TEXTS), encoders.recorded(name)
    assert np.abs(found - expected).max() < 1e-3 < np.ptp(expected) / 10


YES, NO = 258, 259
#: From the publisher's instructions for transformers.
QWENS_PROMPT = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {}\n<Query>: {}\n<Document>: {}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWENS_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
OWN_TEMPLATE = (
    "{% for message in messages if message.role != 'tool' %}"
    "{{ message.role[0] }}={{ message.content | trim }};"
    "{% endfor %}{% if add_generation_prompt %}?{% endif %}"
)
CHAT_TEMPLATE = "{% for it in messages if it.role == 'user' %}{{ it.content }}{% endfor %}"


def qwen3(tmp_path, template=CHAT_TEMPLATE, config=None, **score):
    folder = tiny.write(tmp_path / "qwen", CASES["qwen3"].config | (config or {}))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template)
    modules = [{"type": f"modules.{kind}"} for kind in ("Transformer", "LogitScore")]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_LogitScore").mkdir()
    tokens = {"true_token_id": YES, "false_token_id": NO} | score
    (folder / "1_LogitScore/config.json").write_text(json.dumps(tokens))
    return folder


def next_logits(folder, prompts):
    """mlx-lm's, for "yes" and for "no"."""
    encode = Tokenizer.from_file(str(folder / "tokenizer.json")).encode
    rows = [tiny.reference_logits(folder, encode(prompt).ids)[-1] for prompt in prompts]
    return np.array(rows)[:, [YES, NO]].T


@both_paths
@pytest.mark.parametrize("is_tied", [True, False])
def test_qwen3_is_asked_as_its_publisher_asks_it(tmp_path, kernels, is_tied):
    folder = qwen3(tmp_path, config={"tie_word_embeddings": is_tied})
    model = exo_rs.Model.load(folder, kernels=kernels)
    # The long one takes several steps.
    documents = ["Paris.", "It is {{ far }} away. " * 30, ""]
    for instruction in (None, "Find the town"):
        asked = instruction or QWENS_INSTRUCTION
        yes, no = next_logits(folder, [QWENS_PROMPT.format(asked, QUERY, it) for it in documents])
        found = logits(model, QUERY, documents, instruction=instruction)
        assert np.abs(found - (yes - no)).max() < TOLERANCE[kernels]


def test_a_models_own_template_prompt_and_token_are_used(tmp_path):
    folder = qwen3(tmp_path, OWN_TEMPLATE, false_token_id=None)
    options = {"processing_kwargs": {"chat_template": {"add_generation_prompt": True}}}
    (folder / "sentence_bert_config.json").write_text(json.dumps(options))
    prompts = {"prompts": {"web": "Search"}, "default_prompt_name": "web"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(prompts))
    yes, _ = next_logits(folder, ["s=Search;q=Where;d=Here;?"])
    found = logits(exo_rs.Model.load(folder, kernels="off"), "Where", [" Here "])
    assert found == pytest.approx(yes, abs=1e-3)


def test_only_the_document_is_cut_and_between_characters(tmp_path):
    folder = qwen3(tmp_path, OWN_TEMPLATE, {"max_position_embeddings": 16})
    model = exo_rs.Model.load(folder, kernels="off")
    yes, no = next_logits(folder, ["q=Where;d=abcde;", "q=Where;d=éé;"])
    assert logits(model, "Where", ["abcdefgh" * 100_000, "ééé"]) == pytest.approx(
        yes - no, abs=1e-3
    )
    with pytest.raises(exo_rs.ExoError, match="document 0 have 17 tokens"):
        model.rerank("Where", ["abcdef"], truncate=False)
    with pytest.raises(exo_rs.ExoError, match="leaves no room for a document"):
        model.rerank("Where is it?", ["a"])


@both_paths
def test_qwen3_as_a_classifier(tmp_path, kernels):
    folder = qwen3(tmp_path, OWN_TEMPLATE, {"tie_word_embeddings": True})
    yes, no = next_logits(folder, ["q=Where;d=Here;", "q=Where;d=There;"])

    def with_score(weights):
        table = weights["model.embed_tokens.weight"]
        return weights | {"score.weight": mx.expand_dims(table[YES] - table[NO], 0)}

    tiny.rewrite(folder, with_score)
    tiny.reconfigure(folder, {"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1})
    (folder / "modules.json").write_text(json.dumps([{"type": "modules.Transformer"}]))
    (folder / "1_LogitScore/config.json").unlink()
    found = logits(exo_rs.Model.load(folder, kernels=kernels), "Where", ["Here", "There"])
    assert np.abs(found - (yes - no)).max() < TOLERANCE[kernels]


@pytest.mark.parametrize(
    ("score", "complaint"),
    [
        ({"true_token_id": None}, "true_token_id is missing"),
        ({"false_token_id": tiny.VOCABULARY}, f"has token {tiny.VOCABULARY}"),
        # It is not Qwen's reranker, so its prompt is unknown.
        ({"true_token_id": 7}, "roles query and document"),
    ],
)
def test_a_reranker_that_cannot_be_asked_is_refused(tmp_path, score, complaint):
    with pytest.raises(exo_rs.ExoError, match=complaint):
        exo_rs.Model.load(qwen3(tmp_path, **score))
