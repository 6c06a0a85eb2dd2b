"""Turns a reply's Markdown into a tree of elements for the dashboard.

This runs in a helper process, which `exo.api.markdown` starts. The node imports none of it.
"""
