"""Libraries that stand between a process and MLX. Linux only."""

import subprocess
from importlib.metadata import distribution
from pathlib import Path


def build(name, folder):
    """Compiles NAME.cpp of this folder, and returns the path for LD_PRELOAD."""
    mlx, library = Path(distribution("mlx").locate_file("mlx")), folder / f"{name}.so"
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-w", f"-I{mlx}/include", "-o", library]
    command += [Path(__file__).with_name(f"{name}.cpp"), f"-L{mlx}/lib", "-lmlx"]
    subprocess.run([*command, f"-Wl,-rpath,{mlx}/lib"], check=True)
    return library
