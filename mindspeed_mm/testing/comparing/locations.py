"""Name where in a model a tensor appears. Internal."""

from typing import Literal, NamedTuple

# What torch's checkpoint wrapper and torch.compile put into names. Neither changes a model.
_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")

Kind = Literal["input", "buffer", "output", "input gradient", "parameter gradient"]


class Location(NamedTuple):
    """Where in a model a tensor appears."""

    kind: Kind
    module: str  # "" is the model itself
    part: str  # "output[0]", "input 'x'", or the name of one of the module's own tensors
    call: int = 1

    @classmethod
    def of_member(cls, kind: Kind, name: str) -> "Location":
        """Return the location of a parameter's gradient, or of a buffer, from its full name."""
        module, _, part = plain_name(name).rpartition(".")
        return cls(kind, module, part)

    @property
    def member(self) -> str:
        return f"{self.module}.{self.part}".lstrip(".")

    def __str__(self) -> str:
        if self.kind in ("buffer", "parameter gradient"):
            name = self.member
        else:
            name = f"{self.part} of {self.module}" if self.module else self.part
            name += f" in call {self.call}" if self.call > 1 else ""
        return f"the gradient of {name}" if self.kind.endswith("gradient") else name


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
