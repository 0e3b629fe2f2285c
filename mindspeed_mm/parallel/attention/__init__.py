"""Attention over sharded sequences."""
