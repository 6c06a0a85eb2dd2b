"""Finds the MLX that is installed from Apple's wheels, without importing it."""

import sys
from functools import cache
from importlib import metadata
from pathlib import Path

#: The C API in our shim is compiled against this version, and works with no other.
VERSION = "0.32.2"
INSTALL_COMMAND = "uv sync --extra mlx"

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


def _libraries(wheel: metadata.Distribution) -> tuple[Path, Path]:
    libmlx = Path(str(wheel.locate_file(f"mlx/lib/libmlx{_SUFFIX}")))
    return libmlx, Path(__file__).with_name(f"libexo_mlx{_SUFFIX}")


def problem() -> str | None:
    """Why models cannot run in this environment, with the remedy; None if they can."""
    if (found := _wheel()) is None:
        return f"MLX is not installed; install it with `{INSTALL_COMMAND}`"
    name, wheel = found
    if wheel.version != VERSION:
        return f"{name} is {wheel.version}, but exo needs {VERSION}; run `{INSTALL_COMMAND}`"
    for library in _libraries(wheel):
        if not library.is_file():
            return f"{library} is missing; run `{INSTALL_COMMAND} --reinstall`"
    return None


def locate() -> tuple[str, str] | None:
    """The paths of libmlx and of our shim over it, or None, for the reason that `problem` gives."""
    if (found := _wheel()) is None or problem():
        return None
    libmlx, shim = _libraries(found[1])
    return str(libmlx), str(shim)


def backends() -> list[str]:
    """The back ends that the installed MLX gives, fastest first."""
    return [] if (found := _wheel()) is None or problem() else list(_WHEELS[found[0]])
