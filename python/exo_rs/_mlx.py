"""Finds the MLX that is installed from Apple's wheels, without importing it."""

import json
import os
import shlex
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

#: The C API in our shim is compiled against this version, and works with no other.
VERSION = "0.32.2"

_SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"
#: The wheels that hold libmlx, and the back ends that each gives, by their names in the state.
_WHEELS = {
    "mlx-metal": ["MlxMetal", "MlxCpu"],
    "mlx-cuda-13": ["MlxCuda", "MlxCpu"],
    "mlx-cuda-12": ["MlxCuda", "MlxCpu"],
    "mlx-cpu": ["MlxCpu"],
}


@cache
def _wheel() -> tuple[str, metadata.Distribution] | None:
    for name in _WHEELS:
        try:
            return name, metadata.distribution(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def install_command(extra: str | None = None) -> str:
    """What installs an extra, by default the one in use, in the way that exo was installed."""
    if extra is None:
        wheel = found[0] if (found := _wheel()) else ""
        extra = wheel.replace("cuda-", "cuda") if "cuda" in wheel else "mlx"
    try:
        origin = json.loads(metadata.distribution("exo").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if "url" not in origin or origin.get("dir_info", {}).get("editable"):
        return f"uv sync --extra {extra}"
    url = f"git+{origin['url']}" if "vcs_info" in origin else origin["url"]
    is_tool = Path(sys.prefix, "uv-receipt.toml").exists()
    return f"uv {'tool' if is_tool else 'pip'} install {shlex.quote(f'exo[{extra}] @ {url}')}"


def _libraries(wheel: metadata.Distribution) -> tuple[Path, Path]:
    libmlx = Path(str(wheel.locate_file(f"mlx/lib/libmlx{_SUFFIX}")))
    return libmlx, Path(__file__).with_name(f"libexo_mlx{_SUFFIX}")


def problem() -> str | None:
    """Why models cannot run in this environment, with the remedy; None if they can."""
    if (found := _wheel()) is None:
        return f"MLX is not installed; install it with `{install_command()}`"
    name, wheel = found
    if wheel.version != VERSION:
        return f"{name} is {wheel.version}, but exo needs {VERSION}; run `{install_command()}`"
    for library in _libraries(wheel):
        if not library.is_file():
            return f"{library} is missing; run `{install_command()} --reinstall`"
    return None


def locate() -> tuple[str, str] | None:
    """The paths of libmlx and of our shim over it, or None, for the reason that `problem` gives."""
    if (found := _wheel()) is None or problem():
        return None
    libmlx, shim = _libraries(found[1])
    return str(libmlx), str(shim)


def describe() -> str:
    """The wheel, its version, and the system that it was built for."""
    if (found := _wheel()) is None:
        return "not installed"
    name, wheel = found
    lines = (wheel.read_text("WHEEL") or "").splitlines()
    tags = [line.removeprefix("Tag: ") for line in lines if line.startswith("Tag: ")]
    return " ".join([name, wheel.version, *tags])


def is_cpu_wanted() -> bool:
    return os.environ.get("EXO_DEVICE", "").strip().lower() == "cpu"


def backends() -> list[str]:
    """The back ends that the installed MLX gives, fastest first."""
    if (found := _wheel()) is None or problem():
        return []
    return ["MlxCpu"] if is_cpu_wanted() else list(_WHEELS[found[0]])
