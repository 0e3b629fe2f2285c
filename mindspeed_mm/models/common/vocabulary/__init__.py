"""Layers for a vocabulary that is sharded over the tensor-parallel ranks."""

from ._cross_entropy import vocab_parallel_cross_entropy
from ._embedding import VocabParallelEmbedding
from ._head import VocabParallelHead

__all__ = ["VocabParallelEmbedding", "VocabParallelHead", "vocab_parallel_cross_entropy"]
