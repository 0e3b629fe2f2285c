"""The layers that models are built from."""

__all__: list[str] = []  # each module has its own
