"""The ranks that a case runs on."""

from dataclasses import replace
from pathlib import Path

from mindspeed_mm.parallel import ParallelContext, Schedule, initialize_model_parallel


class Job:
    """The ranks of one run. Cases work in contexts of their own, which an error may break.

    Attributes:
        hosts: all ranks, for messages between the cases.
        checkpoint_dir: where the user wants checkpoints to go, if anywhere.
    """

    def __init__(
        self, launched: ParallelContext, backend: str | None, checkpoint_dir: Path | None
    ) -> None:
        self.hosts, self.device = launched.groups.stage_host, launched.device
        self.checkpoint_dir = checkpoint_dir
        self._launched, self._backend = launched, backend
        self._sizes = launched.tp_size, launched.cp_size, launched.ep_size
        self._contexts: dict[tuple[int, int, int], ParallelContext] = {}

    def context(self, schedule: Schedule | None = None) -> ParallelContext:
        """Return the context of the layout under test, and let it follow `schedule` from now on."""
        parallel = self._context(*self._sizes)
        # A context for each schedule would take communicators, and so device memory, for each.
        parallel.settings = replace(parallel.settings, schedule=schedule or Schedule())
        return parallel

    def context_without_cp(self, tp: int) -> ParallelContext:
        """Return a context of the same ranks, as replicas of `tp` each, without EP."""
        return self.context() if self._sizes == (tp, 1, 1) else self._context(tp, 1, 1)

    def close_contexts(self) -> None:
        """Within an `except` clause, this also breaks off the waits of the other ranks."""
        while self._contexts:
            self._contexts.popitem()[1].destroy()

    def _context(self, tp: int, cp: int, ep: int) -> ParallelContext:
        if (tp, cp, ep) not in self._contexts:
            settings = self._launched.settings
            self._contexts[tp, cp, ep] = initialize_model_parallel(
                tp,
                cp,
                expert_model_parallel_size=ep,
                context_parallel_algo=settings.context_parallel_algo,
                ulysses_degree_in_cp=settings.ulysses_degree_in_cp
                and min(cp, settings.ulysses_size),
                device=self.device,
                backend=self._backend,
                timeout=self._launched.timeout,
            )
        return self._contexts[tp, cp, ep]
