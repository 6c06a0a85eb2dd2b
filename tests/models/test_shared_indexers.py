"""GLM-5.2, in which some layers attend to the tokens that an earlier layer's indexer chose."""

import numpy as np
import pytest

from models.shared_indexers import COLUMNS, RECORDED, write
from support import tiny
from support.equivalence import assert_all_agree
from support.runners import Runners, pipeline, tensor


def test_logits_agree_with_transformers(tmp_path):
    folder, recorded = write(tmp_path / "model"), np.load(RECORDED)
    ids, expected = recorded["ids"].tolist(), recorded["logits"]
    assert np.abs(tiny.logits(folder, "off", ids)[:, :COLUMNS] - expected).max() < 1e-3
    tiny.assert_close(tiny.logits(folder, "on", ids)[:, :COLUMNS], expected, tiny.FLOAT_KERNELS)


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_batching_caching_and_splits_give_the_plain_answers(kernels, tmp_path):
    # One reply stays below this, one passes it, and two prompts are far beyond it.
    folder = write(tmp_path / "model", index_topk=12)
    assert_all_agree(folder, kernels, tmp_path, [pipeline(0, 3, 5), tensor(1, 1)], brief=True)


def test_a_cut_between_an_indexer_and_its_readers_is_refused(tmp_path):
    with pytest.raises(RuntimeError):
        Runners(write(tmp_path / "model"), pipeline(0, 2, 5), tmp_path)
    logs = [path.read_text() for path in tmp_path.iterdir() if path.is_file()]
    assert any("share layer 0's indexer must be on its rank" in log for log in logs)
