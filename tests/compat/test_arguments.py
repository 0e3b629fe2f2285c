"""Megatron's global arguments, and the groups that are made from them."""

import sys
from argparse import Namespace

import pytest
import torch
import torch.distributed as dist

from mindspeed_mm import compat
from mindspeed_mm.compat import mpu
from mindspeed_mm.models.common.ffn import FeedForward
from mindspeed_mm.parallel import ParallelContext, get_parallel_context
from mindspeed_mm.testing import run_ranks


def parsed(*flags, **options):
    sys.argv[1:] = flags
    return compat.parse_args(**options)


def on_a_rank(function):
    """The arguments are global, so pytest's own process must never have any."""
    run_ranks(function, world_size=1)


def test_flags_reach_our_layers():
    def check():
        def add_flag(parser):
            parser.add_argument("--depth", type=int)
            return parser

        flags = "--bf16", "--init-method-std", "0.5", "--depth", "3", "--num-layers", "8"
        args = parsed(*flags, extra_args_provider=add_flag)
        compat.set_args(args)
        assert compat.initialize_model_parallel() is get_parallel_context()
        assert compat.get_args() is args and args.depth == 3 and not args.sequence_parallel
        weight = FeedForward(32).net[2].weight
        assert weight.dtype == torch.bfloat16 and 0.45 < weight.std() < 0.55
        config = compat.core_transformer_config_from_args(args)
        assert 0.11 < config.output_layer_init_method(torch.empty(4000)).std() < 0.14
        config.sequence_parallel = True
        assert not args.sequence_parallel

    on_a_rank(check)


def test_a_rank_forgets_the_arguments_of_the_last_test():
    on_a_rank(lambda: compat.set_args(Namespace(seed=7, fp16=True)))
    (args,) = run_ranks(lambda: vars(compat.get_args()), world_size=1)
    assert args["seed"] == 1234 and not args["fp16"]


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        (["--num-experts", "8"], "num_experts", 8),
        (["--fp8-format", "e4m3"], "fp8", "e4m3"),
        (["--sparse-mode", "2"], "sparse_mode", 2),
        (["--use-tp-pp-dp-mapping"], "use_tp_pp_dp_mapping", True),
    ],
)
def test_what_we_lack_is_refused_by_name(flags, name, value):
    def check():
        refused = pytest.raises(ValueError, match=f"{name}={value!r} is not implemented")
        with refused:
            parsed(*flags, "-q", ignore_unknown_args=True)
        with refused:
            compat.set_args(Namespace(**{name: value}))
        with refused:
            setattr(compat.get_args(), name, value)

    on_a_rank(check)


def test_mistakes_in_initialising_are_named():
    def check():
        compat.set_args(
            Namespace(context_parallel_size=2, context_parallel_algo="megatron_cp_algo")
        )
        for error, message, options in [
            (ValueError, "context_parallel_size=1, but args.context_parallel_size is 2", {}),
            (ValueError, "attention_mask_type='causal'", {"context_parallel_size": 2}),
            (ValueError, "order='tp-dp' is not implemented", {"order": "tp-dp"}),
            (ValueError, "whole on one rank.*common.moe", {"expert_tensor_parallel_size": 2}),
            (TypeError, r"does not take \['params_dtype'\]", {"params_dtype": torch.half}),
        ]:
            with pytest.raises(error, match=message):
                compat.initialize_model_parallel(**options)
        compat.get_args().attention_mask_type = "general"
        parallel = compat.initialize_model_parallel(context_parallel_size=2)
        assert parallel.groups.ring.size == 2

    run_ranks(check, world_size=2)


def test_expert_parallelism_takes_megatrons_flags_and_getters():
    def check():
        mpu = compat.mpu
        assert mpu.get_expert_model_parallel_world_size() == 1
        args = parsed("--expert-model-parallel-size", "2", "--expert-tensor-parallel-size", "1")
        compat.set_args(args)
        with pytest.raises(ValueError, match=r"args\.expert_model_parallel_size is 2"):
            compat.initialize_model_parallel()
        compat.initialize_model_parallel(
            expert_model_parallel_size=2, expert_tensor_parallel_size=1
        )
        with pytest.raises(ValueError, match="comes too late"):
            args.expert_model_parallel_size = 4
        ranks = torch.distributed.get_process_group_ranks(mpu.get_expert_model_parallel_group())
        return (
            ranks,
            mpu.get_expert_model_parallel_rank(),
            mpu.get_expert_model_parallel_world_size(),
        )

    groups = [0, 1], [2, 3]
    assert run_ranks(check, world_size=4) == [(g, rank, 2) for g in groups for rank in range(2)]


def test_a_setting_that_comes_too_late_is_refused():
    def check():
        compat.set_args(args := parsed())
        compat.initialize_model_parallel()
        with pytest.raises(ValueError, match=r"args.sequence_parallel=True comes too late"):
            args.sequence_parallel = True
        with pytest.raises(ValueError, match=r"args.params_dtype=torch.bfloat16 comes too late"):
            args.bf16 = True
        with pytest.raises(ValueError, match="comes too late"):
            compat.set_args(parsed("--fp16"))
        mpu.destroy_model_parallel()
        assert not mpu.model_parallel_is_initialized()
        args.bf16 = True
        assert compat.initialize_model_parallel().params_dtype == torch.bfloat16

    on_a_rank(check)


def test_the_getters_describe_megatrons_grid():
    def check():
        compat.initialize_model_parallel(2, 2, context_parallel_size=2)
        rank, args = dist.get_rank(), compat.get_args()
        assert (args.tensor_model_parallel_size, args.pipeline_model_parallel_size) == (2, 2)
        for axis, step in {"tensor_model": 1, "context": 2, "pipeline_model": 4}.items():
            index = rank // step % 2
            members = [rank - index * step, rank + (1 - index) * step]
            group = getattr(mpu, f"get_{axis}_parallel_group")()
            assert dist.get_process_group_ranks(group) == members
            assert getattr(mpu, f"get_{axis}_parallel_rank")() == index
            assert getattr(mpu, f"get_{axis}_parallel_world_size")() == 2
        over_cp = mpu.get_context_parallel_global_ranks()
        assert over_cp == [rank & ~2, rank | 2]
        assert dist.get_process_group_ranks(mpu.get_data_parallel_group()) == [rank]
        assert dist.get_process_group_ranks(mpu.get_data_parallel_group(True)) == over_cp
        assert mpu.get_data_parallel_src_rank(True) == over_cp[0]
        assert mpu.get_tensor_model_parallel_src_rank() == rank & ~1
        assert (mpu.is_pipeline_first_stage(), mpu.is_pipeline_last_stage()) == (rank < 4, rank > 3)

    run_ranks(check, world_size=8)


def test_another_context_has_the_last_word_on_the_layout():
    def check():
        compat.set_args(parsed("--seed", "5"))
        compat.initialize_model_parallel(2)
        with ParallelContext.single_device(params_dtype=torch.float64).as_current():
            args = compat.get_args()
            assert (args.tensor_model_parallel_size, args.seed) == (1, 5)
            assert compat.core_transformer_config_from_args(args).params_dtype == torch.float64
            assert dist.get_world_size(mpu.get_tensor_model_parallel_group()) == 1
            args.seed = 6
        assert (compat.get_args().tensor_model_parallel_size, compat.get_args().seed) == (2, 6)

    run_ranks(check, world_size=2)
