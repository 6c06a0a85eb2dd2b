"""Checks a reply, which is computed token by token from a cache, against one pass over it all."""

import numpy as np

from support import tiny

#: The tiny tokenizer numbers the bytes that print before the others.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = _PRINTABLE + sorted(set(range(256)) - set(_PRINTABLE))


def top_logprob_errors(logprobs, logits):
    """For each token of a reply, the root mean square error of the likeliest tokens that it
    reports, as a share of the spread of the reference's `logits`."""
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    errors = []
    for reported, row in zip(logprobs, expected, strict=True):
        # An alternative comes without its id, which only a single byte gives away.
        known = [top for top in reported["top"] if len(top["bytes"]) == 1]
        assert len(known) >= len(reported["top"]) / 2 > 0
        differences = [top["logprob"] - row[_BYTES.index(top["bytes"][0])] for top in known]
        errors.append(np.sqrt(np.mean(np.square(differences))))
    return np.array(errors) / logits.std()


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
