"""The HTTP API. It translates; the node decides."""
