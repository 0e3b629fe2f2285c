"""`--ep` either shards experts or is refused."""

import json
from argparse import ArgumentParser

import pytest

from mindspeed_mm.cli import main
from mindspeed_mm.cli.layout import add_layout_arguments, launch_layout
from mindspeed_mm.models import from_config
from mindspeed_mm.parallel import get_parallel_context
from mindspeed_mm.testing import run_ranks
from tests.inference.helpers import byte_tokenizer
from tests.planning.workloads import DECODER, EXPERTS


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate absent hello --ep 2", "--ep 2 must divide --tp, which is 1"),
        ("serve absent --tp 2 --ep 4", "--ep 4 must divide --tp x --cp, which is 2"),
        ("verify --tp 2 --ep 3", "expert_model_parallel_size=3 must divide the 2 rank"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_any_rank_starts(command, message, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(command.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", [pytest.param("generate {} hello", marks=pytest.mark.slow), "serve {}"]
)
def test_a_dense_model_is_refused_before_its_weights_are_read(command, tmp_path, capsys):
    config = {"model_type": "llama", "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def on_rank():
        with pytest.raises(SystemExit, match="1"):
            main([*command.format(tmp_path).split(), "--tp", "2", "--ep", "2"])

    run_ranks(on_rank, world_size=2)
    assert "LlamaForCausalLM has no experts to shard" in capsys.readouterr().err


@pytest.mark.slow
def test_generate_gives_one_devices_answer_with_sharded_experts(tmp_path, capsys):
    tokenizer = byte_tokenizer()
    sizes = {"model_type": "qwen3_moe", "vocab_size": len(tokenizer), "initializer_range": 0.3}
    from_config(DECODER | EXPERTS | sizes).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    def answer(*flags):
        assert main(["generate", str(tmp_path), "hi", "--raw", "--max-new-tokens=8", *flags]) == 0
        return get_parallel_context().ep_size

    assert run_ranks(answer, world_size=1) == [1]
    expected = capsys.readouterr().out
    assert run_ranks(answer, "--tp=2", "--ep=2", world_size=2) == [2, 2]
    assert capsys.readouterr().out == expected != ""


def test_a_script_without_experts_keeps_the_name_for_itself():
    def on_rank():
        parser = ArgumentParser()
        add_layout_arguments(parser)
        parser.add_argument("--ep", type=int)
        return launch_layout(lambda parallel, _: parallel.ep_size, parser.parse_args(["--ep", "2"]))

    assert run_ranks(on_rank, world_size=2) == [1, 1]
