"""Context parallelism for models that were not ported. See docs/stock-models.md."""

from ._parallelize import parallelize
from ._report import OperatorCalls, Report, report
from ._results import replicate
from .tensors.ledger import ReplicationWarning, ShardingError

__all__ = [
    "OperatorCalls",
    "ReplicationWarning",
    "Report",
    "ShardingError",
    "parallelize",
    "replicate",
    "report",
]
