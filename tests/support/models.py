"""The real checkpoint that the tests run."""

import os
import shutil
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
#: A prompt whose greedy reply runs for hundreds of tokens.
STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]


def folder_name(model_id):
    return model_id.replace("/", "--")


def models_root():
    """A folder of OWNER--NAME folders, outside the checkout."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("EXO_TEST_MODELS") or cache / "exo-tests" / "models")


def variant_of(source, root, model_id):
    """A model folder that a test may change. Replace its weights rather than write to them,
    since they are a link to the original."""
    folder = root / folder_name(model_id)
    folder.mkdir(parents=True)
    for file in source.iterdir():
        if file.suffix == ".safetensors":
            (folder / file.name).symlink_to(file)
        elif file.is_dir():
            shutil.copytree(file, folder / file.name)
        elif not file.name.startswith("."):
            shutil.copyfile(file, folder / file.name)
    return folder
