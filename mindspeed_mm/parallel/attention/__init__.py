"""Attention over sharded sequences. Internal."""
