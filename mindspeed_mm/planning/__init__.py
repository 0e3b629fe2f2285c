"""Predict the step time and memory of layouts without any device, by tracing the real layers."""

from ._cluster import Cluster
from ._layout import Layout
from ._prediction import Prediction, predict
from ._search import plan
from ._workload import Workload

__all__ = ["Cluster", "Layout", "Prediction", "Workload", "plan", "predict"]
