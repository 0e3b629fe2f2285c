"""Tensors that hold one rank's slice, but behave like the full tensor. Internal."""
