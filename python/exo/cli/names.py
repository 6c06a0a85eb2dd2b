"""How nodes are named on the terminal."""

from exo.state import JsonObject


def node_name(state: JsonObject, node: str) -> str:
    """As in the node's own log. Several nodes may share a host, and so a name."""
    name = state["nodeIdentities"].get(node, {}).get("friendlyName", "Unknown")
    return f"node {node[:8]}" if name == "Unknown" else f"{name} ({node[:8]})"
