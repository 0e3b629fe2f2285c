"""Run a save through torch's Distributed Checkpoint.

It distributes the writing of replicated boxes over the ranks, and checks that the boxes cover each
tensor.

Its stock writer pickles both the tensors and their index, so the files are written by our own.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from mindspeed_mm.parallel.mesh.group import Group

from ._boxes import LocalBoxes, write_boxes
from .held import Box

Commit = Callable[[dict[str, Any]], None]


def write_all(
    boxes_by_key: Mapping[str, LocalBoxes], file: Path, group: Group, commit: Commit
) -> None:
    """Have each rank write its `file`. Then the first one commits, given the records of all."""
    if group.size == 1:  # a filter that lasts, since `catch_warnings` is not safe in a thread
        warnings.filterwarnings("ignore", ".*assuming the intent is to save in a single process")
    try:
        dcp.save(
            dict(boxes_by_key),
            planner=_Planner(flatten_state_dict=False, flatten_sharded_tensors=False),
            storage_writer=_Writer(file, commit),
            process_group=group.process_group,
            no_dist=group.size == 1,
        )
    except dcp.CheckpointException as failure:  # no Exception, so users' handlers would miss it
        raise failure.failures[min(failure.failures)][0] from None
    except RuntimeError as error:  # from the messages between the steps
        raise RuntimeError(
            f"The save to {file.parent} was cut off, since another rank has died or does not "
            f"answer. Restart the job from the last complete checkpoint. {error}"
        ) from error


class _Planner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        boxes_by_key = self.state_dict.items()
        self.plan = dcp.SavePlan(
            [_item(key, local.shape, box) for key, local in boxes_by_key for box in local.boxes]
        )
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Box:
        return next(box for box in self.state_dict[index.fqn].boxes if box.corner == index.offset)


def _item(key: str, shape: torch.Size, box: Box) -> WriteItem:
    chunk = dcp.ChunkStorageMetadata(torch.Size(box.corner), box.values.shape)
    data = TensorWriteData(chunk, TensorProperties(box.values.dtype), shape)
    return WriteItem(MetadataIndex(key, box.corner), WriteItemType.SHARD, tensor_data=data)


class _Writer(dcp.StorageWriter):
    def __init__(self, file: Path, commit: Commit) -> None:
        self._file = file
        self._commit = commit

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> Future[list[WriteResult]]:
        results = []
        if boxes := [(item.index.fqn, planner.lookup_object(item.index)) for item in plan.items]:
            record = write_boxes(self._file, boxes)
            results.append(WriteResult(MetadataIndex(self._file.name), record["bytes"], record))
        done: Future[list[WriteResult]] = Future()
        done.set_result(results)
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        self._commit({file.index.fqn: file.storage_data for rank in results for file in rank})

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
