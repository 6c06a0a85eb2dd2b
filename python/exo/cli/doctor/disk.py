"""Whether the node's folders can be written, and how much room they have."""

import os
import shutil
from pathlib import Path

from rich.filesize import decimal

from exo.cli.doctor.finding import Finding
from exo.state import JsonObject

#: Enough for the logs and the storage file.
LEAST_BYTES = 100_000_000
#: Enough for a model of 8 billion parameters in 8 bits.
ROOMY_BYTES = 10_000_000_000


def check(survey: JsonObject) -> list[Finding]:
    homes = dict.fromkeys(survey["folders"][name] for name in ("data", "cache"))
    findings = [_folder(Path(home), "the node's files", "EXO_HOME", 0) for home in homes]
    models = _folder(Path(survey["models"]), "models", "EXO_DEFAULT_MODELS_DIR", ROOMY_BYTES)
    return [*(finding for finding in findings if finding.status != "ok"), models]


def _folder(folder: Path, contents: str, variable: str, wanted: int) -> Finding:
    # The node makes the folder when it needs it, inside the nearest one that exists.
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    elsewhere = f"or set {variable} to another folder"
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        detail = f"cannot keep {contents} in {folder}: {nearest} is not a writable folder"
        return Finding("disk", "fail", detail, f"make it one, {elsewhere}")
    usage = shutil.disk_usage(nearest)
    if not usage.total:
        return Finding("disk", "ok", f"{folder} is writable, and its drive does not give its size")
    detail = f"{decimal(usage.free)} is free for {contents} in {folder}"
    if usage.free >= max(wanted, LEAST_BYTES):
        return Finding("disk", "ok", detail)
    remedy = f"free some space, {elsewhere}"
    return Finding("disk", "fail" if usage.free < LEAST_BYTES else "warn", f"only {detail}", remedy)
