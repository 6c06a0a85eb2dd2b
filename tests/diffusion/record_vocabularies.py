"""Trains the tiny tokenizers, and writes each in its publisher's form and as transformers saves it.

Their ids are in every record, so all must be recorded again afterwards.
"""

import json
import shutil

from tokenizers import trainers
from transformers import CLIPTokenizer, Qwen2Tokenizer, T5Tokenizer

from diffusion.cases import CFG, EDIT
from diffusion.folders import HERE

ROOT = HERE / "vocabularies"
TEXT = [CFG.prompt.split("asleep")[0], "under the old oak", CFG.negative_prompt, EDIT.prompt]
#: Each word becomes one token, as with Qwen's own vocabulary, so the counts that it drops hold.
QWEN_TEXT = [
    "system\nuser\nassistant\nPicture 1: \n\n",
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:",
    "Describe the key features of the input image (color, shape, size, texture, objects, "
    "background), then explain how the user's text instruction should alter or modify the image. "
    "Generate a new image that meets the user's requirements while maintaining consistency with "
    "the original input where appropriate.",
]
QWEN_SPECIAL = ["endoftext", "im_start", "im_end", "vision_start", "vision_end", "image_pad"]
QWEN_SPECIAL = [f"<|{name}|>" for name in [*QWEN_SPECIAL, "video_pad"]]
#: For one message from the user, it gives what Qwen3's does.
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)


def trained(empty, texts, **options):
    from tokenizers.pre_tokenizers import ByteLevel

    backend = empty.backend_tokenizer
    alphabet = sorted(ByteLevel.alphabet())
    backend.train_from_iterator(texts, trainers.BpeTrainer(show_progress=False, **options))
    merges = [tuple(pair) for pair in json.loads(backend.to_str())["model"]["merges"]]
    suffix = options.get("end_of_word_suffix")
    ends = [letter + suffix for letter in alphabet] if suffix else []
    return list(dict.fromkeys([*alphabet, *ends, *map("".join, merges)])), merges


def save(tokenizer, name):
    tokenizer.save_pretrained(ROOT / name)
    path = ROOT / name / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()), ensure_ascii=False))


def save_without_json(tokenizer, name, tokens, merges):
    """As transformers 4 saved a slow tokenizer."""
    target = ROOT / name
    target.mkdir()
    vocab = {token: index for index, token in enumerate(tokens)}
    (target / "vocab.json").write_text(json.dumps(vocab, ensure_ascii=False))
    lines = ["#version: 0.2", *map(" ".join, merges)]
    (target / "merges.txt").write_text("\n".join(lines) + "\n")
    added = {index: it.__getstate__() for index, it in tokenizer.added_tokens_decoder.items()}
    special = {key: str(it) for key, it in tokenizer.special_tokens_map.items()}
    config = {
        "added_tokens_decoder": added,
        "model_max_length": tokenizer.model_max_length,
        "tokenizer_class": type(tokenizer).__name__,
        **special,
    }
    (target / "tokenizer_config.json").write_text(json.dumps(config, indent=1))
    (target / "special_tokens_map.json").write_text(json.dumps(special, indent=1))


def main():
    shutil.rmtree(ROOT, ignore_errors=True)
    tokens, merges = trained(CLIPTokenizer(), TEXT, end_of_word_suffix="</w>")
    tokens += ["<|startoftext|>", "<|endoftext|>"]
    vocab = {token: index for index, token in enumerate(tokens)}
    clip = CLIPTokenizer(vocab, merges, model_max_length=77)
    save(clip, "clip-saved")
    save_without_json(clip, "clip", tokens, merges)

    words = sorted({f"▁{word.strip('.,')}" for text in TEXT for word in text.split()})
    letters = ["▁", "é", *map(chr, range(33, 127))]
    scores = [(word, -3.0) for word in words] + [(letter, -5.0) for letter in letters]
    vocab = [("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scores]
    save(T5Tokenizer(vocab, extra_ids=0, model_max_length=512), "t5")

    tokens, merges = trained(Qwen2Tokenizer(), TEXT + QWEN_TEXT)
    vocab = {token: index for index, token in enumerate(tokens)}
    qwen = Qwen2Tokenizer(vocab, merges, unk_token=None, model_max_length=131072)
    qwen.add_tokens(QWEN_SPECIAL, special_tokens=True)
    qwen.eos_token = "<|im_end|>"
    save(qwen, "qwen2-saved")
    save_without_json(qwen, "qwen2", tokens, merges)
    qwen.add_tokens(["<think>", "</think>"])
    qwen.chat_template = TEMPLATE
    save(qwen, "qwen3")


if __name__ == "__main__":
    main()
