"""All cases, in the order in which they run."""

from functools import partial

from . import mixture, training
from .attention import attention
from .attention_cases import CASES
from .check import Check
from .decoding import decoding
from .mixers import DeltaNet, PartialBlocks, WholeBlocks, WithSinks, one_step
from .networks import DiT, DualStream, SingleStream
from .resharding import resharding
from .training import overlapped

CHECKS = (
    *(Check(case.name, case.summary, partial(attention, case)) for case in CASES),
    Check("dit", "Wan's block", partial(overlapped, DiT, even=True)),
    Check("dual-stream", "Flux's joint block", partial(overlapped, DualStream, even=False)),
    Check("single-stream", "Flux's fused block", partial(overlapped, SingleStream, even=True)),
    Check("sinks", "a gate and sinks", partial(one_step, WithSinks)),
    Check("blocks", "a mask of whole blocks", partial(one_step, WholeBlocks)),
    Check("partial-blocks", "and of partial ones", partial(one_step, PartialBlocks)),
    Check("delta-net", "two packed documents", partial(one_step, DeltaNet)),
    Check("model", "a language model", training.plain),
    Check("recompute", "its layers run again", training.recomputed_blocks),
    Check("overlap", "collectives overlapped", training.overlap),
    Check("head-groups", "its heads run again", training.recomputed_heads),
    Check("reduction", "reduced in backward", training.reduction),
    Check("ddp", "under DDP", training.ddp),
    Check("fsdp", "under FSDP2", training.fsdp),
    Check("experts", "grouped matmuls", mixture.experts),
    Check("dispatch", "tokens sent to experts", mixture.dispatch),
    Check("checkpoint", "into another layout", resharding),
    Check("decoding", "a batch, paged", decoding),
)
