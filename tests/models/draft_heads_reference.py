"""Prints a head's logits, `[lengths, depth, vocabulary]`, for `draft_heads.py` to record."""

import importlib
import json
import sys
from pathlib import Path


def with_mlx_vlm(job):
    import mlx.core as mx
    from mlx_vlm.speculative.drafters import get_mtp_splitter, load_drafter

    mx.disable_compile()
    gather_qmm = mx.gather_qmm
    mx.gather_qmm = lambda *given, global_scale=None, **options: gather_qmm(*given, **options)
    config = json.loads(Path(job["published"], "config.json").read_text())
    kind = config["model_type"]
    package = importlib.import_module(f"mlx_vlm.models.{kind}")
    language = importlib.import_module(f"mlx_vlm.models.{kind}.language")
    if "text_config" in config:
        settings = package.TextConfig.from_dict(config["text_config"])
    else:
        settings = package.ModelConfig.from_dict(config)
    model = language.LanguageModel(settings)
    tensors = mx.load(str(Path(job["converted"], "model.safetensors")))
    model.load_weights([(name.removeprefix("language_model."), tensors[name]) for name in tensors])
    model.eval()

    is_assistant = kind == "gemma4"
    head, _ = load_drafter(job["apart" if is_assistant else "published"])
    if not is_assistant:
        _, split = get_mtp_splitter(source_config=config).prepare(Path(job["published"]))
        ours = mx.load(str(Path(job["apart"], "model.safetensors")))
        assert split.keys() == ours.keys(), split.keys() ^ ours.keys()

    def drafts(length):
        prompt, rows = mx.array([job["ids"][:length]]), []
        following = job["ids"][length:]

        def force(logits):
            if is_assistant and head.masked_embedding is not None:
                logits = mx.where(logits == logits.min(), -mx.inf, logits)
            rows.append(logits.reshape(-1).tolist())
            return mx.array([[following[len(rows) % job["depth"]]]])

        options = {"position_ids": mx.arange(length)[None]} if kind.startswith("qwen3_5") else {}
        output = model(
            prompt, cache=model.make_cache(), return_hidden=True, return_shared_kv=True, **options
        )
        # Its Qwen3-Next returns no states; Qwen3.5's are those of the inner model.
        hidden = model.model(prompt) if kind == "qwen3_next" else output.hidden_states[-1]
        hidden = getattr(model, "speculative_draft_hidden", lambda it: it)(hidden)
        cache = head.reset(model)
        if is_assistant:
            head.set_shared_kv(output.shared_kv_states, length, length - 1)
        else:
            head.prefill_from_target_hidden(prompt, hidden, following[0], force)
        head.draft_block(following[0], hidden[:, -1:], cache, job["depth"] + 1, force)
        return rows[: job["depth"]]

    return [drafts(length) for length in job["lengths"]]


def with_transformers(job):
    import torch
    import transformers
    from transformers.modeling_layers import MtpModel

    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["published"], dtype=torch.float32, experts_implementation="eager"
    )
    # It finds the head by the number that the real model's has.
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    model.config.num_mtp_layers = 1
    if hasattr(model.config, "mlp_layer_types"):
        model.config.mtp_mlp_layer_types = ["sparse"]
    head = MtpModel.from_pretrained(model)

    def drafts(length):
        states, rows = model.model(torch.tensor([job["ids"][:length]])).last_hidden_state, []
        for end in range(length + 1, length + 1 + job["depth"]):
            tokens, positions = torch.tensor([job["ids"][1:end]]), torch.arange(1, end)[None]
            state = head.forward_layer(0, states, positions, None, input_ids=tokens)[:, -1:]
            rows.append(head.shared_head(state).flatten().tolist())
            states = torch.cat([states, state], dim=1)
        return rows

    return [drafts(length) for length in job["lengths"]]


if __name__ == "__main__":
    reference = {"mlx_vlm": with_mlx_vlm, "transformers": with_transformers}[sys.argv[1]]
    print(json.dumps(reference(json.load(sys.stdin))))
