"""exo's Rust core: models, nodes, cluster state and networking."""

from exo_rs._native import *  # noqa: F403
from exo_rs._native import __version__ as __version__
