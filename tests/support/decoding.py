"""Checks a reply, which is computed token by token from a cache, against one pass over it all."""

import numpy as np

from support import tiny


def checked_reply(model, prompt, count, tolerance=2e-3):
    """Returns the reply's tokens, and how many of the prompt's came from the prefix cache."""
    options = {"temperature": 1, "seed": 3, "logit_bias": {tiny.END: -100}}
    reply = model.complete(prompt, max_tokens=count, top_logprobs=0, **options)
    pieces = list(reply)
    ids = [piece.token for piece in pieces]
    assert len(ids) == count
    logits = np.asarray(model.logits(prompt + ids[:-1]))[len(prompt) - 1 :]
    expected = logits[np.arange(count), ids] - np.log(np.exp(logits).sum(axis=1))
    found = [piece.logprobs["chosen"]["logprob"] for piece in pieces]
    assert np.abs(found - expected).max() < tolerance
    return ids, reply.usage["cached_tokens"]
