"""Predict what a layout costs without any device, by tracing the real layers."""

from ._prediction import Prediction, predict
from ._search import plan
from ._workload import Workload
from .cluster import Cluster
from .layout import Layout

__all__ = ["Cluster", "Layout", "Prediction", "Workload", "plan", "predict"]
