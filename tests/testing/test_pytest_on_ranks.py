"""Warnings, prints and pytest's own fixtures on ranks."""

import functools
import logging
import sys
import threading
import warnings

import pytest
import torch.distributed as dist

from mindspeed_mm.testing import DistributedTest, run_ranks
from mindspeed_mm.testing.ranks.caller import in_caller
from tests.processes import without_gloo

WIDTH = 3
SIZES = {"small": 1, "large": 2}
CALLS = []


class SlowPathWarning(RuntimeWarning):
    pass


class Shape:
    @staticmethod
    def corners():
        return 4


def double(x):
    return 2 * x


def warn_of_slow_path():
    warnings.warn("a slow path", SlowPathWarning, stacklevel=1)


def test_a_warning_of_several_ranks_arrives_once():
    def work():
        warn_of_slow_path()
        if dist.get_rank() == 2:
            warnings.warn("only here", stacklevel=1)

    with pytest.warns() as caught:
        run_ranks(work, world_size=3)
    assert [(each.category, str(each.message), each.filename) for each in caught] == [
        (SlowPathWarning, "a slow path", __file__),
        (UserWarning, "only here", __file__),
    ]


@pytest.mark.filterwarnings("error")
def test_an_error_filter_raises_on_the_rank():
    assert run_ranks(lambda parallel: parallel.tp_rank, tp=2) == [0, 1]
    with pytest.raises(SlowPathWarning) as caught:
        run_ranks(warn_of_slow_path, world_size=2)
    assert "in warn_of_slow_path" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("ignored", "count"),
    [
        ({"category": RuntimeWarning}, 0),
        ({"category": UserWarning}, 1),
        ({"module": __name__}, 0),
        ({"module": "another"}, 1),
        ({"message": "a slow"}, 0),
    ],
)
def test_filters_choose_as_in_one_process(ignored, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", **ignored)
        run_ranks(warn_of_slow_path, world_size=2)
    assert len(caught) == count


def test_warnings_survive_a_failure_and_a_lock():
    def work():
        warnings.warn(UserWarning("with a lock", threading.Lock()), stacklevel=1)
        raise KeyError

    with pytest.warns(UserWarning, match="with a lock"), pytest.raises(KeyError):
        run_ranks(work, world_size=1)


def test_every_line_is_labelled(capsys):
    def work():
        print("one\ntwo, ", end="", flush=True)
        in_caller(int)  # the caller reads the output meanwhile
        print(f"你好 {dist.get_rank()}", end="")
        logging.getLogger("mine").warning("logged")

    run_ranks(work, world_size=2)
    out, err = capsys.readouterr()
    assert sorted(without_gloo(out).splitlines()) == [
        "[rank 0] one",
        "[rank 0] two, 你好 0",
        "[rank 1] one",
        "[rank 1] two, 你好 1",
    ]
    assert sorted(err.splitlines()) == ["[rank 0] logged", "[rank 1] logged"]


def state():
    return WIDTH, dict(SIZES), Shape().corners(), double(5)


UNPATCHED = (3, {"small": 1, "large": 2}, 4, 10)


@pytest.mark.parametrize("fails", [False, True])
def test_a_ranks_patches_are_undone(fails, monkeypatch):
    def work():
        monkeypatch.setattr(sys.modules[__name__], "WIDTH", 7 + dist.get_rank())
        assert state()[0] == 7 + dist.get_rank()
        if fails:
            dist.barrier()
            raise KeyError

    if fails:
        with pytest.raises(KeyError):
            run_ranks(work, world_size=2)
    else:
        run_ranks(work, world_size=2)
    assert run_ranks(state, world_size=2) == [UNPATCHED] * 2


@pytest.fixture
def patched(monkeypatch):
    module, original = sys.modules[__name__], double
    monkeypatch.setattr(module, "WIDTH", 4)
    monkeypatch.setattr(module, "WIDTH", 5)
    monkeypatch.setitem(SIZES, "small", 0)
    monkeypatch.delitem(SIZES, "large")
    monkeypatch.setattr(Shape, "corners", staticmethod(lambda: 3))
    monkeypatch.setattr(module, "double", functools.wraps(double)(lambda x: original(x) + 1))
    return 5, {"small": 0}, 3, 11


def test_the_callers_patches_go_where_monkeypatch_goes(patched, monkeypatch):
    assert run_ranks(lambda _: state(), monkeypatch, world_size=2) == [patched] * 2
    assert state() == patched
    assert run_ranks(state, world_size=2) == [UNPATCHED] * 2


def test_a_patch_that_cannot_travel_is_named(monkeypatch):
    monkeypatch.setitem(SIZES, "lock", threading.Lock())
    with pytest.warns(UserWarning, match="do not get monkeypatch's value for 'lock'"):
        assert run_ranks(lambda _: state(), monkeypatch, world_size=1) == [UNPATCHED]


@pytest.mark.parametrize("name", ["capsys", "capfd", "caplog", "request", "pytestconfig"])
def test_fixtures_of_pytests_process_are_refused_by_name(name, request):
    fixture = request.getfixturevalue(name)
    with pytest.raises(TypeError, match=f"The fixture `{name}` belongs to pytest's process"):
        run_ranks(lambda: fixture, world_size=2)


def note_call(rank):
    CALLS.append(rank)
    return len(CALLS)


def test_a_rank_can_have_the_caller_do_something():
    def work():
        with pytest.raises(ZeroDivisionError):
            in_caller(lambda: 1 / 0)
        with pytest.raises(RuntimeError, match="while answering one of its own ranks"):
            in_caller(lambda: run_ranks(print, world_size=1))
        return in_caller(note_call, dist.get_rank())

    CALLS.clear()
    assert sorted(run_ranks(work, world_size=2)) == [1, 2]
    assert sorted(CALLS) == [0, 1]


class TestFixtures(DistributedTest):
    def test_a_fixtures_patches_hold(self, patched):
        assert state() == patched

    def test_recwarn(self, recwarn):
        warn_of_slow_path()
        assert [each.category for each in recwarn] == [SlowPathWarning]
