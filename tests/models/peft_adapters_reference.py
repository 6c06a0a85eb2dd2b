"""The half of `peft_adapters.py` that needs torch and PEFT. For each adapter it saves a new one,
prints its name, waits for a line while the tensors are seeded, and then loads and runs it."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM


def load(folder, tokens):
    model = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    return model


def main(root):
    jobs = json.loads((root / "jobs.json").read_text())
    names, sys.stdout = sys.stdout, sys.stderr
    for name, (base, options) in jobs["adapters"].items():
        tokens, folder = options.pop("tokens", None), root / "adapters" / name
        config = LoraConfig(r=3, lora_alpha=7, task_type="CAUSAL_LM", **options)
        get_peft_model(load(root / base, tokens), config).save_pretrained(folder)
        print(name, file=names, flush=True)
        sys.stdin.readline()
        model = PeftModel.from_pretrained(load(root / base, tokens), folder).eval()
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([jobs["ids"]]), use_cache=False).logits
        np.save(root / f"{name}.npy", logits[0].numpy())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
