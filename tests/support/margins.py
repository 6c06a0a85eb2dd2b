"""Keeps routers and indexers away from near ties, so that a test can bound every token's error.

Rounding can tip a near tie between two experts or two keys. Either choice is right, but they give
very different logits, and a limit that allowed for that would hide real faults. There are two ways
to avoid one:

- `clear_tokens` leaves the model alone, and picks an input on which the reference has no near tie.
- `steer` changes the routers so that no input has one. That also suits generated tokens, and
  rounding so coarse that few inputs would do.
"""

from unittest import mock

import mlx.core as mx
import numpy as np
from mlx_lm.utils import load_model

from support import tiny

#: As a share of the scores' spread: several times what each kind of rounding moves them by.
FLOAT16_CACHE, ROUNDED_INPUTS = 0.004, 0.12


def narrowest(model, ids):
    """For each choice that mlx-lm's `model` makes, and each token, the gap between the last score
    that is kept and the first that is not, as a share of the scores' spread."""
    with mock.patch.object(mx, "argpartition", wraps=mx.argpartition) as spy:
        model(mx.array([ids]))
    gaps = [_gaps(*call.args, **call.kwargs) for call in spy.call_args_list]
    # An indexer of blocks makes a choice for each of its heads.
    return np.concatenate([[], *gaps]).reshape(-1, len(ids))


def _gaps(scores, kth, axis):
    scores = np.moveaxis(np.array(scores), axis, -1)
    ranked = np.sort(scores.reshape(-1, scores.shape[-1]))
    # mlx-lm keeps either those up to `kth`, or with a negative `kth` those from it on.
    below, above = (kth, kth + 1) if kth >= 0 else (kth - 1, kth)
    # An indexer masks later keys with minus infinity. Which of those it keeps does not matter.
    is_masked = np.isinf(ranked[:, below])
    gaps = ranked[:, above] - np.where(is_masked, 0, ranked[:, below])
    return np.where(is_masked, np.inf, gaps / ranked[np.isfinite(ranked)].std())


def clear_tokens(folder, count, margin):
    """Seeded tokens for which every choice of the float32 reference is won by at least `margin`."""
    model, _ = load_model(folder)
    model.set_dtype(mx.float32)
    return clear_tokens_of(model, count, margin)


def clear_tokens_of(model, count, margin):
    ids, generator = np.array(tiny.tokens(count)), np.random.default_rng(1)
    # A token changes no choice before it, so the clear start of the sequence only grows.
    for _ in range(20 * count):
        is_close = (narrowest(model, ids.tolist()) < margin).any(axis=0)
        if not is_close.any():
            return ids.tolist()
        ids[is_close] = generator.integers(0, tiny.END, is_close.sum())
    raise AssertionError(f"no {count} tokens have a margin of {margin}")


#: The first channels of the hidden state, which `steer` takes for itself.
MARKERS = 6
EMBEDDINGS = ("embed_tokens.weight", "embeddings.weight")
ROUTERS = (".gate.weight", ".router.weight", ".router.proj.weight", ".router.layer.weight")
ROUTER_BIASES = ("e_score_correction_bias", "router_bias", ".router.bias", "expert_bias")
#: The projections whose output is added to the hidden state.
OUTPUTS = ("o_proj", "out_proj", "wo_b", "down_proj", "fc2", "fc2_latent_proj", "output_linear")
OUTPUTS += ("routed_expert_up_proj",)


def steer(weights, top_k):
    """Makes a token's experts follow from its id, by a wide margin in any format.

    Its embedding sets one of the marker channels, no layer writes to those, and the routers read
    nothing else. Neighbouring tokens still go to different experts, with weights that depend on the
    size of the hidden state. `weights` are numpy arrays by name, and are changed in place.
    """
    routers = 0
    for name, values in weights.items():
        module, kind = name.split(".")[-2:]
        if name.endswith(EMBEDDINGS):
            values[:, :MARKERS] = 0.5 * np.eye(MARKERS)[np.arange(len(values)) % MARKERS]
        elif name.endswith(ROUTERS):
            values[:] = _router(values.shape, top_k, first=routers)
            routers += 1
        elif name.endswith(ROUTER_BIASES):
            values *= 0.1
        elif module in OUTPUTS and kind == "weight":
            values[..., :MARKERS, :] = 0
        elif module in OUTPUTS:
            values[..., :MARKERS] = 0
        elif ("norm" in module and values.ndim == 1) or name.endswith("router.scale"):
            values[:MARKERS] = 1
    assert routers, "the model has no router under a known name"
    return weights


def _router(shape, top_k, first):
    """Each marker favours `top_k` experts in a row, which lie in at most two groups."""
    experts, matrix = shape[0], np.zeros(shape)
    stride = max(1, experts // MARKERS)
    for marker in range(MARKERS):
        chosen = (first + stride * marker + np.arange(top_k)) % experts
        matrix[:, marker] = -3
        matrix[chosen, marker] = np.linspace(3, 2, top_k)
    return matrix
