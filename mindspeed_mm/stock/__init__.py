"""Context parallelism for models that were not ported. See docs/stock-models.md."""

from ._calls import replicate
from ._parallelize import parallelize
from ._report import OperatorCalls, Report, report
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
