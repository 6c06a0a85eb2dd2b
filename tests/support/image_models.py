"""Tiny image pipelines under the ids that the tests of routes, commands and pages use."""

from diffusion import folders
from support.models import folder_name

#: Distilled: it takes neither guidance nor a negative prompt.
SCHNELL = "tiny/flux-schnell"
#: It only edits, and takes guidance.
KONTEXT = "tiny/flux-kontext"
#: It takes both.
QWEN = "tiny/qwen-image"
#: It makes pictures, and edits several at once.
KLEIN = "tiny/klein"


def write_image_models(root):
    for model in (SCHNELL, KONTEXT, QWEN, KLEIN):
        folders.write(model.removeprefix("tiny/"), root / folder_name(model))
    return root
