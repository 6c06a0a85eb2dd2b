"""Files that are not ours to commit: recordings of exo, and publishers' chat templates.

They lie in `../shared`, beside the clone. Without that folder their tests skip, and say so. With
it, each test asserts how many it read, so that none passes on no input.
"""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[3] / "shared"
CONTRACT = FOLDER / "exo-contract"
TEMPLATES = FOLDER / "chat-templates"
REAL_CONFIGS = FOLDER / "real-configs"

needs_contract = pytest.mark.skipif(not CONTRACT.is_dir(), reason=f"{CONTRACT} is absent")
needs_configs = pytest.mark.skipif(not REAL_CONFIGS.is_dir(), reason=f"{REAL_CONFIGS} is absent")
needs_templates = pytest.mark.skipif(not TEMPLATES.is_dir(), reason=f"{TEMPLATES} is absent")


def published_templates():
    """As a test's parameters. Without the folder, one that skips stands for them all."""
    if not TEMPLATES.is_dir():
        return [pytest.param(None, marks=needs_templates, id="published")]
    return [pytest.param(path, id=path.stem) for path in sorted(TEMPLATES.glob("*.jinja"))]
