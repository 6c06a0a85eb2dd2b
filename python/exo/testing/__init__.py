"""Real exo nodes for a program's own tests, kept apart from any other exo on the machine.

with exo.testing.cluster(2) as cluster:
    cluster.place("smollm2-135m", min_nodes=2)
    client = openai.OpenAI(base_url=cluster.base_url, api_key="unused")
"""

from exo.testing._cluster import Cluster, cluster
from exo.testing._node import Node, NodeError

__all__ = ["Cluster", "Node", "NodeError", "cluster"]
