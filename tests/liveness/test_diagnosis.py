from mindspeed_mm.parallel.mesh.liveness.diagnosis import SILENT, Report, diagnose


def waiting(place, **counts):
    return Report(
        counts={f"gloo {k}": n for k, n in counts.items()}, place=place, communicating=True
    )


def test_a_rank_that_finished_in_order_is_not_blamed_for_a_late_one():
    reports = {
        0: waiting("backward", a=5),
        1: Report(counts={"gloo a": 4}, place="load (data.py:3)"),
        2: Report(counts={"gloo b": 9}, gone="has returned"),
    }
    text = diagnose(reports, 0).text
    assert (
        "waiting for rank 1. Rank 1 is late: it is in load (data.py:3). Rank 0 waits in b" in text
    )


def test_a_device_waits_wherever_its_host_is():
    reports = {
        0: Report(counts={"nccl a": 5}, place="log"),
        1: Report(counts={"nccl a": 4, "nccl b": 8}, place="log"),
        2: Report(counts={"nccl b": 7}, place="load"),
        3: Report(counts={"nccl c": 2}, gone="has returned"),
    }
    verdict = diagnose(reports, 0)
    assert verdict.text.startswith("The job is waiting for rank 2.")
    assert verdict.waiting == [0, 1]


def test_a_rank_that_stopped_inside_the_collective_is_found():
    reports = {0: waiting("save", a=5), 1: Report(counts={"gloo a": 5}, gone=SILENT)}
    assert "Rank 1 does not respond" in diagnose(reports, 0).text


def test_ranks_that_wait_for_each_other():
    text = diagnose({0: waiting("save", a=5, b=1), 1: waiting("backward", a=4, b=2)}, 0).text
    assert "for each other. Rank 0 waits in save. Rank 1 waits in backward." in text


def test_a_thousand_ranks_fit_in_a_few_lines():
    reports = {rank: waiting("backward", world=5) for rank in range(1000)}
    text = diagnose(reports | {617: Report(counts={"gloo world": 4}, gone=SILENT)}, 0).text
    assert "waiting for rank 617." in text
    assert "Ranks 0, 1, 2, 3, 4, 5, 6 and 992 more wait in backward." in text
