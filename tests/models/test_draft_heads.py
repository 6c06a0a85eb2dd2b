"""Multi-token prediction heads: their logits against references, and replies that they draft."""

import shutil

import mlx.core as mx
import numpy as np
import pytest

import exo_rs
from models import draft_heads
from models.cases import CASES
from models.draft_heads import COLUMNS, DEPTH, FAMILIES, IDS, LENGTHS, RECORDED
from support import tiny

every_family = pytest.mark.parametrize("name", FAMILIES)
RECORDS = np.load(RECORDED)


def head_logits(folders, kernels, lengths=LENGTHS):
    """`[lengths, depth, vocabulary]`."""
    model = exo_rs.Model.load(folders[0], draft_head=folders[1], kernels=kernels)
    return np.array([model.draft_logits(IDS[:n], IDS[n : n + DEPTH]) for n in lengths])


def kept(found, expected):
    """Both as rows, with zero for the tokens that an assistant's centroids leave out."""
    assert np.array_equal(np.isinf(found), np.isinf(expected))
    return [np.nan_to_num(it, neginf=0).reshape(-1, it.shape[-1]) for it in (found, expected)]


@every_family
def test_logits_agree_with_the_reference_at_every_depth(name, tmp_path):
    family = FAMILIES[name]
    folders = family.write_published(tmp_path, *family.steered())
    found, expected = kept(head_logits(folders, "off")[..., :COLUMNS], RECORDS[name])
    assert np.abs(found - expected).max() < 1e-3
    found, expected = kept(head_logits(folders, "on")[..., :COLUMNS], RECORDS[name])
    tiny.assert_close(found, expected, tiny.FLOAT_KERNELS)


@pytest.mark.parametrize("name", [name for name in FAMILIES if not FAMILIES[name].head_config])
def test_a_head_is_found_in_its_own_folder_or_beside_the_model(name, tmp_path):
    family = FAMILIES[name]
    model, head = family.steered()
    folder, own = family.write_apart(tmp_path, model, head, shards=2, index=True)

    def assert_agrees(head_folder):
        found = head_logits([folder, head_folder], "off", LENGTHS[:1])
        assert np.abs(found[..., :COLUMNS] - RECORDS[name][:1]).max() < 1e-3

    with pytest.raises(exo_rs.InvalidRequestError, match="no draft head"):
        assert_agrees(None)
    assert_agrees(own)
    shutil.copy(own / "model.safetensors", folder / "mtp.safetensors")
    assert_agrees(None)
    # Some converters add the publisher's tensors as they are, and others convert them in place.
    for convert in (family.publish, dict):
        mx.save_safetensors(str(folder / "mtp.safetensors"), convert(draft_heads.arrays(head)))
        assert_agrees(None)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "deepseek_v3", "gemma4-moe"])
def test_a_quantised_half_precision_head_agrees_and_stays_in_half_precision(name, tmp_path):
    def convert(keep_codes):
        def parts(name, value):
            if value.ndim == 1 or value.shape[-1] % 32 or not name.endswith("weight"):
                value = value.astype(mx.bfloat16)
                return {name: value if keep_codes else value.astype(mx.float32)}
            codes = mx.quantize(value.astype(mx.bfloat16), group_size=32, bits=8)
            if not keep_codes:
                tables = (table.astype(mx.float32) for table in codes[1:])
                return {name: mx.dequantize(codes[0], *tables, group_size=32, bits=8)}
            names = (name.removesuffix("weight") + end for end in ("weight", "scales", "biases"))
            return dict(zip(names, codes, strict=True))

        return lambda tensors: dict(it for item in tensors.items() for it in parts(*item).items())

    family, written = FAMILIES[name], []
    for keep_codes in (False, True):
        written.append(family.write_apart(tmp_path / str(keep_codes), *family.steered()))
        for folder in written[-1]:
            tiny.rewrite(folder, convert(keep_codes))
    wide, narrow = written

    def first_drafts(folders, kernels):
        """The limits are for one pass. A random head magnifies an error that it is fed back."""
        return head_logits(folders, kernels, range(2, 12))[:, 0]

    expected, found = first_drafts(wide, "off"), first_drafts(narrow, "off")
    assert np.array_equal(mx.array(found).astype(mx.bfloat16).astype(mx.float32), found)
    tiny.assert_close(found, expected, tiny.BFLOAT16_MLX)
    tiny.assert_close(first_drafts(narrow, "on"), expected, CASES[name].rounding)


def test_bad_arguments_are_named(tmp_path):
    family = FAMILIES["qwen3_5"]
    folder, _ = family.write_published(tmp_path, *family.seeded())
    with pytest.raises(exo_rs.InvalidRequestError, match="draft_head must be a folder"):
        exo_rs.Model.load(folder, draft_head=tmp_path / "nowhere")
    model = exo_rs.Model.load(folder)
    for prompt, following, words in [
        ([], [1], "prompt must have 1 to"),
        ([1], [1] * 65, "following must have 1 to 64"),
        ([1], [tiny.VOCABULARY], str(tiny.VOCABULARY)),
    ]:
        with pytest.raises(exo_rs.InvalidRequestError, match=words):
            model.draft_logits(prompt, following)
