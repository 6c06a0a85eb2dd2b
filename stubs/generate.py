"""Writes exo_rs's type stub from the built extension, or with --check compares the two.

`stubs/exo_rs.pyi` is a link to the file in the package, which is how the wheel gets it.
"""

import sys
from pathlib import Path

from exo_rs import _native

stub = Path(__file__).with_name("exo_rs.pyi")
if sys.argv[1:] != ["--check"]:
    stub.write_text(_native._stub())
elif stub.read_text() != _native._stub():
    sys.exit(f"{stub} is out of date; run `uv run python stubs/generate.py`")
