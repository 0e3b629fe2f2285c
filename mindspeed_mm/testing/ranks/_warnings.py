"""Make warnings on the ranks behave as if the caller had issued them."""

import contextlib
import pickle
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mindspeed_mm.launching.failure import pickled_exception

Filter = tuple[str, Any, str, Any, int]  # as in `warnings.filters`, but with the category's name


@dataclass(frozen=True)
class RankWarning:
    category: str
    text: str
    file: str
    line: int
    pickled: bytes | None = field(compare=False)

    def show(self) -> None:
        """Pass it to whatever records or prints warnings here. The rank has applied the filters."""
        warning: Any = UserWarning(f"{self.category}: {self.text}")
        if self.pickled is not None:
            with contextlib.suppress(Exception):  # its class may exist on the rank alone
                warning = pickle.loads(self.pickled)
        warnings.showwarning(warning, type(warning), self.file, self.line)


def current_filters() -> list[Filter]:
    """Categories go by name, so that no rank imports a library just to ignore its warnings."""
    return [
        (action, text, _name(category), module, line)
        for action, text, categories, module, line in warnings.filters
        for category in (categories if isinstance(categories, tuple) else [categories])
    ]


@contextlib.contextmanager
def recorded_warnings(filters: Iterable[Filter], found: list[RankWarning]) -> Iterator[None]:
    """Apply another process's filters, and add to `found` what they let through."""
    with warnings.catch_warnings(record=True) as log:
        warnings.resetwarnings()
        applied: Any = warnings.filters
        applied.extend(
            (action, text, _NamedCategory(name, (Warning,), {}), module, line)
            for action, text, name, module, line in filters
        )
        try:
            yield
        finally:
            for each in log:
                pickled = (
                    pickled_exception(each.message) if isinstance(each.message, Warning) else None
                )
                name, text = _name(each.category), str(each.message)
                found.append(RankWarning(name, text, each.filename, each.lineno, pickled))


def show_once(of_each_rank: Iterable[list[RankWarning]]) -> None:
    """Show what several ranks have warned of as often as one process would."""
    merged: Counter[RankWarning] = Counter()
    for found in of_each_rank:
        merged |= Counter(found)
    for warning in merged.elements():
        warning.show()


class _NamedCategory(type):
    """Stands in a filter for the category whose full name it has."""

    def __subclasscheck__(cls, category: type) -> bool:
        return cls.__name__ in map(_name, category.__mro__)


def _name(category: type) -> str:
    return f"{category.__module__}.{category.__name__}"
