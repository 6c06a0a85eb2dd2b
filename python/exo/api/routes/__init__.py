"""The routes that describe and manage the cluster."""
