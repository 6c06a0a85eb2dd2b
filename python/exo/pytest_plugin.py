"""pytest's fixtures for `exo.testing`. Every run of pytest imports this, so it imports no more."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from exo.testing import Cluster, Node


@pytest.fixture(scope="session")
def exo_node(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Node]:
    """A running exo node that the session's tests share. `base_url` is for an OpenAI client."""
    from exo.testing import cluster

    with cluster(home=tmp_path_factory.mktemp("exo")) as started:
        yield started.nodes[0]


@pytest.fixture
def exo_cluster(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Cluster]]:
    """Starts exo nodes for one test: `exo_cluster(3)`. It takes what `exo.testing.cluster` does."""
    from exo.testing import cluster

    nodes: list[Node] = []
    with ExitStack() as running:

        def start(size: int = 1, **options: Any) -> Cluster:
            options.setdefault("home", tmp_path_factory.mktemp("exo"))
            started = running.enter_context(cluster(size, **options))
            nodes.extend(started.nodes)
            return started

        yield start
    # pytest shows these for a test that has failed.
    for node in nodes:
        request.node.add_report_section("teardown", f"log of {node!r}", node.log())
