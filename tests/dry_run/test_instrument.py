"""The dry run counts what plain torch code is known to do."""

import resource

import pytest
import torch
import torch.distributed as dist

from tests.dry_run import _install, counting, real_integers, run_dry


def test_kernels_waits_and_copies_are_counted_in_order():
    def program(parallel):
        with counting() as counts:
            x = torch.ones(3, 5).to(parallel.device)
            (x @ x.T).sum().item()
        return counts

    [counts] = run_dry(program)
    assert [call.kind for call in counts.calls] == [
        *("device wait", "blocking copy", "kernel", "kernel", "device wait", "blocking copy")
    ]
    assert counts.blocking_copies == ["to device", "to host"]
    assert counts.calls[2].bytes == (15 + 15 + 9) * 4
    assert counts.fallbacks == counts.collectives == counts.host_messages == []


def test_small_copies_keep_their_values_and_kernels_give_zeros():
    def program(parallel):
        x = torch.arange(1, 7).view(2, 3).to(parallel.device)
        gathered = x.new_empty(4, 3)
        dist.all_gather_into_tensor(gathered, x, group=parallel.tp_pg)
        copies = x.T.contiguous().tolist(), gathered.tolist()
        del gathered  # the sum gets its memory
        return copies, (x + x).tolist(), x.tolist()

    rows = [[1, 2, 3], [4, 5, 6]]
    copies = [[1, 4], [2, 5], [3, 6]], rows + rows
    assert run_dry(program, tp=2) == [(copies, [[0] * 3] * 2, rows)] * 2


def test_integers_are_real_on_request_and_cost_no_further_wait():
    def program(parallel):
        x = torch.tensor([3, 0, 7]).to(parallel.device)
        with real_integers():
            with counting() as counts:
                large = x * 2 > 5
            return large.nonzero().tolist(), counts.device_waits

    assert run_dry(program) == [([[0], [2]], [])]


def test_ddp_passes_the_checks_for_which_it_reads_values():
    def program(parallel):
        model = parallel.ddp(torch.nn.Linear(3, 5, device=parallel.device))
        for _ in range(3):  # it orders its buckets anew in the second step
            with counting() as counts:
                model(torch.ones(2, 3, device=parallel.device)).sum().backward()
        return counts.collectives

    # One for the gradients, and one to tell which parameters were used.
    assert run_dry(program, dp=2) == [["HcclAllReduce"] * 2] * 2


def test_every_fallback_to_the_cpu_is_named():
    def program(parallel):
        true = torch.tensor(True).to(parallel.device)
        with counting() as counts:
            torch._assert_async(true)
            torch._assert_async(true)
        return counts.fallbacks

    assert run_dry(program) == [["aten::_assert_async"] * 2]


def test_collectives_and_their_overlap_on_eight_ranks():
    def program(parallel):
        x = torch.empty(64, 64, device=parallel.device)
        with counting() as counts:
            dist.all_to_all_single(torch.empty_like(x), x, group=parallel.cp_pg)
            x @ x
            sizes = [16] * 4
            work = dist.all_to_all_single(x.clone(), x, sizes, sizes, parallel.cp_pg, async_op=True)
            x @ x
            work.wait()
            work = dist.all_reduce(x, group=parallel.tp_pg, async_op=True)
            x + x
            work.wait()
            x @ x
            dist.all_reduce(torch.ones(1), group=parallel.groups.replica_host.process_group)
        with counting() as first_use:
            dist.all_reduce(x, group=parallel.groups.stage.process_group)
        return counts, first_use

    for counts, first_use in run_dry(program, tp=2, cp=4):
        assert counts.collectives == ["HcclAlltoAll", "HcclAlltoAllV", "HcclAllReduce"]
        assert {call.bytes for call in counts.calls if call.kind == "collective"} == {64 * 64 * 4}
        assert counts.overlapped_collectives == ["HcclAlltoAllV"]
        assert counts.host_messages == ["allreduce"]
        assert [len(each.communicators) for each in (counts, first_use)] == [0, 1]


def test_device_memory_is_counted_and_costs_no_real_memory():
    def program(parallel):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        with counting() as counts:
            torch.ones(2**30, device=parallel.device).exp()
        return counts.peak_memory, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before

    [(device_bytes, host_kib)] = run_dry(program)
    assert device_bytes == pytest.approx(8 * 2**30, rel=1e-3)
    assert host_kib < 100 * 2**10


def test_a_machine_without_a_compiler_gets_a_reason(monkeypatch):
    run_dry(lambda parallel: None)  # skips where something else is missing
    monkeypatch.setenv("PATH", "")
    assert _install.install.__wrapped__() == "No NPU dry run: it needs gcc and nm."
