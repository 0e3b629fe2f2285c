"""What the rest of the library knows of a model family."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ._base import ModelBase
from ._sample import Sample
from ._signature import Signature

BlockKinds = Callable[[Any], tuple[Any, Sequence[int]]]


@dataclass(frozen=True)
class ModelSpec:
    """One architecture of a family.

    Its name is that of its class, which configs give as `architectures` or `_class_name`. The
    class itself says which config it takes, and has the names of its weights in `file_names`.

    Args:
        model_class: a subclass of `PretrainedModel`. It is built as
            `model_class(config, parallel=parallel)`.
        model_type: the `model_type` in the config of a transformers model. A config that names no
            class means the first architecture of this type.
        example_inputs: for the planner. It is given a `Sample`, and returns the keywords of one
            call of the model. Without it, the model cannot be planned.
        block_kinds: lets the planner trace one block of each kind, instead of all. Name the
            config's options that count the blocks, in the order of the model's `Blocks`, such as
            `["num_layers"]` or `["vision_config.depth"]`. If the blocks of one list differ, give
            a function instead. It maps a config to a smaller one, with the number of blocks that
            each remaining block stands for.
        signature: for the server. It maps a config to the model's `Signature`. Without it, `serve`
            needs `inputs=`. A `TextGenerator` needs none.
    """

    model_class: type[ModelBase]
    _: KW_ONLY
    model_type: str | None = None
    example_inputs: Callable[[Sample], Mapping[str, Any]] | None = None
    block_kinds: Sequence[str] | BlockKinds | None = None
    signature: Callable[[Any], Signature] | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.model_class, type) and issubclass(self.model_class, ModelBase)):
            raise TypeError(f"{self.model_class!r} must be a subclass of PretrainedModel.")
        self.model_class.config_class()
        if isinstance(self.block_kinds, str):
            object.__setattr__(self, "block_kinds", [self.block_kinds])

    @property
    def name(self) -> str:
        """The name of the architecture."""
        return self.model_class.__name__


@dataclass(frozen=True)
class FamilySpec:
    """The architectures that share one implementation. Pass it to `register_family`.

    Args:
        name: the family's own, such as "wan".
        models: its architectures.
    """

    name: str
    models: Sequence[ModelSpec]

    def __post_init__(self) -> None:
        is_list = isinstance(self.models, Sequence) and self.models
        if not is_list or not all(isinstance(model, ModelSpec) for model in self.models):
            raise TypeError(f"models={self.models!r} must be a list of one ModelSpec or more.")
        object.__setattr__(self, "models", tuple(self.models))
