"""The code in which faults are planted, and the tests that are nearest to each of its files."""

# Area -> source files -> test files, nearest first. Sources are patterns under `mindspeed_mm`, and
# the first that matches a file counts. Tests are named by their folder and what follows `test_`.
_TABLE = {
    "layers": {
        "models/common/attention/_joint.py": "layers/joint_attention layers/diffusion_blocks",
        "models/common/attention/_sparse.py": "layers/sparse_attention",
        "models/common/attention/added_key.py": "layers/diffusion_blocks models/wan",
        "models/common/attention/single_stream.py": "layers/diffusion_blocks models/flux",
        "models/common/attention/*call*.py": "attention/errors own_loop/calls_that_differ",
        "models/common/attention/_overrides.py": "own_loop/overrides attention/users_habits",
        "models/common/attention/_structure.py": "attention/order",
        "models/common/attention/*[a-z].py": (
            "attention/interface attention/errors attention/parity"
        ),
        "models/common/linear.py": "layers/linear layers/ffn",
        "models/common/matmul.py": "layers/linear attention/parity training/lora",
        "models/common/_late_gradient.py": "layers/linear attention/parity training/lora",
        "models/common/hooks.py": "attention/schedule attention/order",
        "models/common/vocabulary/_ties.py": "own_loop/ties",
        "models/common/block_checks.py": "layers/ffn own_loop/calls_that_differ",
        "models/common/ffn.py models/common/activations.py": "layers/ffn layers/tiles",
        "models/common/normalize.py": "layers/normalize layers/transformer",
        "models/common/rotary.py models/common/_frequencies.py": "layers/rotary",
        "models/common/patches.py": "layers/patches",
        "models/common/tiles.py": "layers/tiles",
        "models/common/transformer.py models/common/merging.py": "layers/transformer",
        "models/common/vocabulary/*[a-z].py": "layers/vocabulary layers/tiles own_loop/own_models",
        "models/common/diffusion/*[a-z].py": "layers/diffusion_blocks models/wan models/flux",
        "models/common/modulation.py models/common/conditioning.py": (
            "layers/diffusion_blocks models/wan models/flux"
        ),
        "models/common/streams.py": "own_loop/joined_streams",
        "models/common/image_tokens.py": "models/smolvlm models/qwen2_5_vl",
        "models/common/patch_grids.py": "models/qwen2_5_vl models/qwen3_vl",
        "models/common/dropout.py": "random/dropout",
        "models/common/lora/*[a-z].py": "training/lora models/adapters",
    },
    "exchanges": {
        "parallel/exchanges/exchange.py": "parallel/collectives attention/parity",
        "parallel/exchanges/transport.py": "parallel/collectives attention/parity",
        "parallel/exchanges/collectives.py": "parallel/collectives attention/parity",
        "parallel/exchanges/asynchronous.py parallel/exchanges/linear_maps.py": (
            "parallel/collectives attention/schedule own_loop/second_derivatives"
        ),
        "models/common/communications/_*[a-z].py": "parallel/collectives",
        "parallel/exchanges/tokens.py parallel/partition.py": "parallel/context attention/parity",
        "parallel/attention/_ring.py": "attention/ring attention/parity",
        "parallel/attention/core.py": "attention/parity attention/interface",
        "parallel/attention/heads.py": "attention/parity attention/interface",
        "parallel/exchanges/steps.py parallel/schedule.py parallel/attention/route/_*.py": (
            "attention/parity attention/schedule attention/order"
        ),
    },
    "gradients": {
        "parallel/gradients/reduction.py": "training/gradients own_loop/reduction",
        "parallel/gradients/overflow.py": "training/gradients own_loop/reduction",
        "parallel/exchanges/buckets.py": "training/gradients own_loop/reduction",
        "parallel/gradients/overlapped.py parallel/gradients/_arrivals.py": (
            "training/gradients training/order"
        ),
        "parallel/gradients/clipping.py": "training/norms own_loop/reduction",
        "parallel/gradients/norms.py": "training/norms own_loop/reduction",
        "parallel/gradients/token_mean.py": "training/norms own_loop/reduction",
        "parallel/parameters/weights.py": "own_loop/reduction training/guard training/gradients",
        "parallel/parameters/parameter_state.py": (
            "own_loop/reduction training/guard training/gradients"
        ),
        "parallel/gradients/_ddp_follower.py": (
            "own_loop/reduction training/guard training/gradients"
        ),
        "parallel/gradients/guard.py": "training/guard own_loop/reduction",
        "parallel/parameters/shard*.py": "layers/linear training/gradients",
        "parallel/gradients/ddp.py": "training/wrappers own_loop/reduction",
        "parallel/gradients/fsdp.py": "training/wrappers own_loop/reduction",
        "parallel/parameters/fsdp_parity.py": "training/wrappers own_loop/reduction",
        "parallel/parameters/fsdp_internals.py": "training/wrappers own_loop/reduction",
    },
}


def areas(root):
    """Return {area: {source file: its nearest test files}}, with paths relative to `root`."""
    found = {}
    for area, rows in _TABLE.items():
        nearest = found[area] = {}
        for patterns, names in rows.items():
            tests = [f"tests/{name.replace('/', '/test_')}.py" for name in names.split()]
            for pattern in patterns.split():
                sources = sorted(root.glob(f"mindspeed_mm/{pattern}"))
                if not sources:
                    raise FileNotFoundError(f"No file matches {pattern}. Update {__file__}.")
                for source in sources:
                    nearest.setdefault(source.relative_to(root).as_posix(), tests)
    return found
