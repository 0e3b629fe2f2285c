"""Typed configs, read from JSON without importing the library that wrote it."""

from __future__ import annotations

import copy
import math
import re
import types
import typing
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields
from itertools import chain
from typing import Any, ClassVar, Literal, TypeVar, Union

from mindspeed_mm.checkpoint.json_files import brief, check_depth

C = TypeVar("C", bound="ModelConfig")

# What transformers writes into the config of any model, and what no forward pass of ours reads.
_BOOKKEEPING = frozenset(
    """
    architectures auto_map dtype finetuning_task gradient_checkpointing id2label label2id
    initializer_factor initializer_range model_type name_or_path prefix problem_type
    task_specific_params tf_legacy_loss tokenizer_class torch_dtype torchscript
    transformers.js_config transformers_version unsloth_fixed unsloth_version use_bfloat16

    chunk_size_feed_forward output_attentions output_hidden_states return_dict use_cache
    is_decoder tie_encoder_decoder tie_word_embeddings

    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping
    encoder_no_repeat_ngram_size exponential_decay_length_penalty length_penalty max_length
    min_length no_repeat_ngram_size num_beam_groups num_beams num_return_sequences output_scores
    remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens temperature
    top_k top_p typical_p
    """.split()  # noqa: SIM905
)
_NEVER_ON: dict[str, tuple[Any, ...]] = {
    "add_cross_attention": (False,),
    "is_encoder_decoder": (False,),
    "is_causal": (True,),
    "pruned_heads": ({},),
}
# What transformers or diffusers reads in the config of any model that has it.
_READ_BY_ALL = frozenset(
    """
    attention_chunk_size compression_config fusion_config head_dim layer_types num_kv_shared_layers
    per_layer_config quantization_config sliding_window
    """.split()  # noqa: SIM905
)
# By a word in an option's name. A config is refused before anything of that size is built.
_LIMITS = {"layers": 100_000, "depth": 100_000, "vocab": 2**24}
_LIMITS |= dict.fromkeys(("position", "window", "len", "id"), 2**62)
_LIMIT_OF_WIDTHS = 2**20


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The typed options of a model. Subclass it as a `@dataclass(frozen=True, kw_only=True)`.

    Each field is a key of config.json, which is checked against the field's annotation. A field
    may be another `ModelConfig`, for a section of the file. Check the values against each
    other in `__post_init__`. A key that is no field is kept and saved again, and can be read as an
    attribute or an item. It gets one warning, unless it is in `only` or `unused`.

    Attributes:
        only: options that are implemented for the listed values alone, as in
            `{"qk_norm": ("rms_norm",)}`. Any other value is an error.
        unused: keys that have no bearing on the computation.
        authors_keys: for a model of diffusers, keys that only its authors' own configs have.
        authors_weights: likewise, patterns of keys that only their files of weights have.
    """

    only: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    unused: ClassVar[tuple[str, ...]] = ()
    authors_keys: ClassVar[tuple[str, ...]] = ()
    authors_weights: ClassVar[tuple[str, ...]] = ()

    _source: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    _unknown: tuple[str, ...] = field(default=(), repr=False, compare=False)

    @classmethod
    def upgrade(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Rewrite other spellings of the options as those of the fields."""
        return values

    @classmethod
    def override(cls, values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Return `values` with `overrides` in their place. A section changes only in their keys."""
        return _overridden(values, overrides)

    @classmethod
    def from_dict(cls: type[C], values: Mapping[str, Any]) -> C:
        """Check the contents of a config.json, and return them typed."""
        check_depth(values, "The config")
        source = with_whole_token_ids(copy.deepcopy(dict(values)))
        # A section that is null has its defaults.
        given = {k: v for k, v in source.items() if v is not None or not k.endswith("_config")}
        current, hints = cls.upgrade(copy.deepcopy(given)), _field_types(cls)
        unread = sorted(current.keys() - hints.keys())
        unknown = tuple(name for name in unread if cls._is_unknown(name, current[name]))
        for each in fields(cls):
            if each.name not in current and each.default is each.default_factory is MISSING:
                raise ValueError(f"{cls.__name__} needs {each.name!r}. Add it to the config.")
        typed = {
            name: _convert(current[name], hint, f"{cls.__name__}.{name}")
            for name, hint in hints.items()
            if name in current
        }
        for name in typed.keys() & cls.only.keys():
            cls._check_supported(name, current[name], cls.only[name])
        return cls(**typed, _source=source, _unknown=unknown)

    @classmethod
    def _is_unknown(cls, name: str, value: Any) -> bool:
        """Raise if the original would act on this key, which is no field."""
        harmless = name in cls.unused or name in _BOOKKEEPING or name.endswith("_token_id")
        if (supported := cls.only.get(name, _NEVER_ON.get(name))) is not None:
            if value is not None:
                cls._check_supported(name, value, supported)
            return False
        if harmless or name.startswith("_") or value is None:
            return False
        if name in _READ_BY_ALL:
            raise ValueError(
                f"The option {name}={brief(value)} is not implemented by {cls.__name__}. If it "
                f"has no bearing on the results, remove it or pass overrides={{{name!r}: None}}."
            )
        return True

    def unknown_keys(self) -> list[str]:
        """Return the keys that were passed over, also those of sections."""
        sections = (getattr(self, name) for name in _field_types(type(self)))
        inner = (each.unknown_keys() for each in sections if isinstance(each, ModelConfig))
        return list(dict.fromkeys(chain(self._unknown, *inner)))

    @classmethod
    def _check_supported(cls, name: str, value: Any, supported: tuple[Any, ...]) -> None:
        if _as_json(value) not in _as_json(supported):
            raise ValueError(
                f"The option {name}={brief(value)} is not implemented by {cls.__name__}, which "
                f"supports only {' or '.join(map(repr, supported))}."
            )

    def to_dict(self) -> dict[str, Any]:
        """Return the values as they were read, with any fields that have been replaced since."""
        read = self.from_dict(self._source) if self._source else None
        changed = {
            name: getattr(self, name)
            for name in _field_types(type(self))
            if read is None or getattr(self, name) != getattr(read, name)
        }
        return _as_json({**self._source, **changed})

    def __getattr__(self, name: str) -> Any:
        source = self.__dict__.get("_source", {})
        if name not in source:
            raise AttributeError(f"{type(self).__name__} has no option {name!r}.")
        return source[name]

    def __contains__(self, name: str) -> bool:
        return name in self.__dataclass_fields__ or name in self._source

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        return getattr(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        """Return an option, or `default` if the config has none of that name."""
        return getattr(self, name) if name in self else default


def _field_types(config: type) -> dict[str, Any]:
    hints = typing.get_type_hints(config)
    return {each.name: hints[each.name] for each in fields(config) if each.name[0] != "_"}


def _convert(value: Any, hint: Any, name: str) -> Any:
    is_union = typing.get_origin(hint) in (Union, types.UnionType)
    for option in typing.get_args(hint) if is_union else (hint,):
        if (converted := _as_type(value, option, name)) is not MISSING:
            _check_range(converted, name)
            return converted
    wanted = hint.__name__ if type(hint) is type else str(hint).replace("typing.", "")
    raise ValueError(f"{name} is {brief(value)}, but must be {wanted}.")


def _check_range(value: Any, name: str) -> None:
    words = re.findall("[a-z]+", name.partition(".")[2])
    if type(value) in (int, float) and value < 0 and not name.endswith(("_id", "]")):
        raise ValueError(f"{name} is {value}, but it cannot be negative.")
    most = max((_LIMITS[word] for word in words if word in _LIMITS), default=_LIMIT_OF_WIDTHS)
    if type(value) is int and value > most:
        raise ValueError(f"{name} is {value}, and the limit is {most}. Check the config.")


def _as_type(value: Any, hint: Any, name: str) -> Any:
    """Return a JSON value as the type `hint`, or MISSING if it is none."""
    kind, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is Any:
        return value
    if kind is Literal:
        return value if value in arguments else MISSING
    if kind in (tuple, list):
        return _as_sequence(value, kind, arguments, name)
    if issubclass(kind, ModelConfig) and isinstance(value, Mapping):
        return kind.from_dict(value)
    if kind in (int, float):
        # Some editors and tools write 1.0 as 1, or the other way round.
        is_number = type(value) is int or (type(value) is float and math.isfinite(value))
        return kind(value) if is_number and (kind is float or value % 1 == 0) else MISSING
    return value if isinstance(value, kind) else MISSING


def _as_sequence(value: Any, kind: type, arguments: tuple[Any, ...], name: str) -> Any:
    if not isinstance(value, list | tuple):
        return MISSING
    if kind is list or not arguments or arguments[-1] is Ellipsis:
        arguments = (arguments[0] if arguments else Any,) * len(value)
    if len(arguments) != len(value):
        return MISSING
    return kind(_convert(value[i], hint, f"{name}[{i}]") for i, hint in enumerate(arguments))


def _as_json(value: Any) -> Any:
    if isinstance(value, ModelConfig):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


def _overridden(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for name, new in overrides.items():
        is_section = name.endswith(("_config", "_parameters"))
        merges = is_section and all(isinstance(x, Mapping) for x in (merged.get(name), new))
        merged[name] = _overridden(merged[name], new) if merges else new
    return merged


def with_whole_token_ids(values: dict[str, Any]) -> dict[str, Any]:
    """Some tools write the number 2 as 2.0."""

    def whole(x: Any) -> Any:
        if isinstance(x, list):
            return [whole(each) for each in x]
        return int(x) if type(x) is float and x.is_integer() else x

    ids = {name: whole(x) for name, x in values.items() if str(name).endswith("_token_id")}
    sections = {name: x for name, x in values.items() if isinstance(x, dict)}
    return values | ids | {name: with_whole_token_ids(x) for name, x in sections.items()}
