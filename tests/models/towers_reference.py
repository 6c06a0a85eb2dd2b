"""What transformers makes of the models in `towers.py`, which runs this in a Python with torch."""

import base64
import io
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from PIL import Image
from safetensors import safe_open
from torchvision.transforms.functional import pil_to_tensor, to_pil_image


def published(name: str) -> str:
    """transformers saves three of Kimi's names otherwise than Moonshot does."""
    name = name.replace("model.blocks.", "model.layers.").replace("model.mm_", "mm_")
    return name.replace("encoder.patch_embed.", "patch_embed.")


def shapes(folder: Path) -> dict[str, list[int]]:
    model = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)
    with safe_open(folder / "model.safetensors", "pt") as file:
        return {published(name): file.get_slice(name).get_shape() for name in sorted(file.keys())}


class KimiOnPillow(hf.Kimi_K25ImageProcessor):
    """Moonshot's own processor resizes with Pillow, which rounds unlike torchvision."""

    def resize(self, images: torch.Tensor, size: Any, resample: int) -> torch.Tensor:
        resized = (to_pil_image(it).resize((size.width, size.height), resample) for it in images)
        return torch.stack([pil_to_tensor(it) for it in resized])


def processor_of(folder: Path, config: Any) -> Any:
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<end>")
    if config.model_type == "idefics3":
        side = config.vision_config.image_size // config.vision_config.patch_size
        tokens = (side // config.scale_factor) ** 2
        return hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(**settings), tokenizer, tokens)
    if config.model_type == "kimi_k25":
        return hf.Kimi_K25Processor(
            KimiOnPillow(**settings), tokenizer, hf.Kimi_K25VideoProcessor()
        )
    if config.model_type == "gemma4":
        names = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
        names |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        tokenizer = hf.PreTrainedTokenizerFast.from_pretrained(
            folder, pad_token="<end>", extra_special_tokens=names
        )
        images, sounds = hf.Gemma4ImageProcessorPil(**settings), hf.Gemma4AudioFeatureExtractor()
        return hf.Gemma4Processor(sounds, images, tokenizer, hf.Gemma4VideoProcessor())
    images = hf.Qwen2VLImageProcessorPil(**settings)
    return hf.Qwen3VLProcessor(images, tokenizer, hf.Qwen3VLVideoProcessor())


def reply(folder: Path, messages: list[Any], length: int, top: int) -> dict[str, Any]:
    model, report = hf.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    processor = processor_of(folder, model.config)
    urls = [part["image_url"]["url"] for part in messages[0]["content"] if "image_url" in part]
    images = [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]
    text = processor.tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )
    inputs = processor(text=[text], images=[images], return_tensors="pt")
    output = model.generate(
        **inputs,
        max_new_tokens=length,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    best = torch.cat(output.logits).log_softmax(-1).topk(top)
    assert len(best.values) == length
    return {
        "prompt_tokens": inputs["input_ids"].shape[1],
        "tokens": best.indices[:, 0].tolist(),
        "logprobs": [[round(value, 5) for value in row] for row in best.values.tolist()],
    }


if __name__ == "__main__":
    task = {"shapes": shapes, "replies": reply}[sys.argv[1]]
    folders, *arguments = json.load(sys.stdin)
    print(json.dumps([task(Path(folder), *arguments) for folder in folders]))
