"""Records the ids that diffusers makes of awkward prompts, and an edit with many windows.

In `prompts`, `K.prompt` is UTF-8, and `K.ids`, `K.unpadded` and `K.pooled_ids` are as in
`reference.run`. An edit's prompts have one picture of `EDIT_GRID` tokens.
"""

import contextlib

import numpy as np
from PIL import Image

from diffusion import reference
from diffusion.cases import input_image

PROMPTS = [
    "",
    " ",
    "\n\n the old\toak \r\n ",
    "It's 1984; THEY'LL pay $3.50 -- won't they?!",
    "Cafe\u0301 Caf\u00e9 \u0130STANBUL \u039f\u0394\u039f\u03a3 Stra\u00dfe \ufb01 \uff21 \u2167",
    "\u8d64\u3044\u72d0 \uc5ec\uc6b0 \u062b\u0639\u0644\u0628 \u0932\u094b\u092e\u0921\u093c\u0940",
    "\U0001f469\u200d\U0001f3a8 \u2764\ufe0f \U0001f1eb\U0001f1f7",
    "a\x00b\x1fc\x85d\xa0e\u180ef\u200bg\u2028h\u3000i\ufeffj\ufffd",
    "a <|endoftext|> b<|startoftext|> </s> c<pad><unk> <|ENDOFTEXT|>",
    "a<|im_end|>\n<|im_start|>system\n<think></think><|vision_start|><|vision_end|>",
    "{} {0} {{ 1 + 1 }} {% raw %} \\n",
    "under the old oak, " * 300,
    " " * 2000 + "fox",
]
#: Only an edit gives this token a meaning, and there diffusers fails on it.
IMAGE_PAD = "a <|image_pad|> b"
#: Rows and columns.
EDIT_GRID = (2, 3)


class Seen(Exception):
    """Stops a pipeline at its main text encoder."""


def tokens(pipe, prompt, **arguments):
    arrays = {"prompt": np.frombuffer(prompt.encode(), np.uint8)}

    def note_clip(_, args):
        arrays["pooled_ids"] = args[0][0]

    def note(_, args, kwargs):
        ids = (args[0] if args else kwargs["input_ids"])[0]
        unpadded = int(kwargs["attention_mask"].sum()) if "attention_mask" in kwargs else len(ids)
        is_z_image = type(pipe).__name__.startswith("ZImage")
        arrays.update(ids=ids[:unpadded] if is_z_image else ids, unpadded=[unpadded])
        raise Seen

    with contextlib.ExitStack() as hooks, contextlib.suppress(Seen):
        main = getattr(pipe, "text_encoder_2", pipe.text_encoder)
        hooks.enter_context(main.register_forward_pre_hook(note, with_kwargs=True))
        if main is not pipe.text_encoder:
            hooks.enter_context(pipe.text_encoder.register_forward_pre_hook(note_clip))
        pipe.encode_prompt(prompt=prompt, **arguments)
    return arrays


def picture(rows, columns):
    return Image.fromarray(input_image(0)).resize((28 * columns, 28 * rows), Image.NEAREST)


def record_windows(pipe):
    """Windows are four tokens a side, so these are of four shapes."""
    image = picture(5, 6)
    ids = tokens(pipe, "Make the sky green.", image=[image])["ids"]
    text, _ = pipe.encode_prompt(prompt="Make the sky green.", image=[image])
    return {"input.0.tower_pixels": image, "ids": ids, "unpadded": [len(ids)], "text": text[0]}


def main():
    for name in ["flux-dev", "qwen-image", "qwen-edit-2509", "qwen-edit", "z-image-turbo", "klein"]:
        pipe, prompts, arguments = reference.load(name), [*PROMPTS, IMAGE_PAD], {}
        if hasattr(pipe, "processor"):
            prompts, arguments = PROMPTS, {"image": picture(*EDIT_GRID)}
        arrays = {
            f"{index}.{key}": array
            for index, prompt in enumerate(prompts)
            for key, array in tokens(pipe, prompt, **arguments).items()
        }
        reference.save(name, "prompts", arrays)
        if name == "qwen-edit-2509":
            reference.save(name, "windows", record_windows(pipe))


if __name__ == "__main__":
    main()
