"""How each of torch's operators runs on sharded tensors, with a file for each kind. Internal."""

from . import (  # noqa: F401 - importing a file registers its rules
    _attention,
    _convolutions,
    _indexing,
    _joining,
    _losses,
    _matmuls,
    _multihead,
    _norms,
    _pointwise,
    _random,
    _reductions,
    _resampling,
    _views,
)
from ._metadata import QUESTIONS as QUESTIONS
from ._table import RULES as RULES
from ._table import NoRule as NoRule
