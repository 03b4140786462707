"""Thin adapters from other frameworks to the public API. Each needs its own extra."""
