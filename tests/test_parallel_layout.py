"""What a parallel layout decides without other ranks: its checks, its stages, its memory and its shard files."""

import itertools
import os
import weakref
from pathlib import Path

import pytest
import torch
from helpers import ROOT, create_small_model, run_cli_expecting_error, write_config_file
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import rampbert
from benchmarks.layouts import simulate_layout
from rampbert import BERTConfig
from rampbert.config import TrainConfig
from rampbert.distributed.meta_device import allocate_parameters, build_on_meta
from rampbert.distributed.pipeline_stages import assign_layers, check_model_can_be_split
from rampbert.distributed.tensor_parallel import TensorParallelPlan
from rampbert.model.flops import count_layer_flops
from rampbert.training.forward_sizes import select_pipeline_sizes
from rampbert.utils import shard_files
from rampbert.utils.shard_files import Chunk, ShardReader, write_chunks

TENSOR, PIPELINE = "--run.tensor_parallel_size", "--run.pipeline_parallel_size"


@pytest.mark.parametrize(
    "world_size, arguments, message",
    [
        (6, [f"{TENSOR}=2", f"{PIPELINE}=2"], "run.pipeline_parallel_size (2) must divide the number of ranks (6)"),
        (4, [f"{TENSOR}=4"], "run.tensor_parallel_size (4) must divide model.n_heads (2)"),
        (2, [f"{TENSOR}=2", "--model.ffn_hidden_size=33"], "must divide model.ffn_hidden_size (33)"),
        (3, [f"{PIPELINE}=3"], "run.pipeline_parallel_size (3) must be at most model.n_layers (2)"),
        (2, ["--run.sequence_parallel=true"], "run.sequence_parallel needs a run.tensor_parallel_size above 1"),
        (2, [f"{TENSOR}=2", "--run.sequence_parallel=true", "--train.seq_len=15"], "must divide train.seq_len (15)"),
        (2, [f"{PIPELINE}=2", "--run.precision=fp8"], "run.precision=fp8 does not work with a run.pipeline_parallel"),
        (
            2,
            [f"{TENSOR}=2", "--train.quantization=int8"],
            "train.quantization does not work with a run.tensor_parallel",
        ),
        (2, [f"{TENSOR}=2", "--train.eight_bit=true"], "train.eight_bit does not work with a run.tensor_parallel"),
    ],
)
def test_invalid_layout_is_rejected_before_the_data_is_read(
    make_tiny_config, monkeypatch, capsys, world_size, arguments, message
):
    config_path = write_config_file(make_tiny_config(data__train_path="missing"))
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    assert message in run_cli_expecting_error(capsys, "plan", config_path, *arguments)


def test_one_process_rejects_a_layout_of_several(make_tiny_config):
    with pytest.raises(rampbert.UserError, match=r"run.tensor_parallel_size \(2\).*start a multiple of 2 ranks"):
        rampbert.train(make_tiny_config(run__tensor_parallel_size=2, run__dir="run"))
    assert not Path("run").exists()


def test_batch_sizes_follow_the_data_parallel_size(make_tiny_config, monkeypatch):
    def plan_batch_size(world_size, **options):
        monkeypatch.setenv("WORLD_SIZE", str(world_size))
        return rampbert.plan(make_tiny_config(train__max_batch_size="auto", **options))["micro_batch_size"]

    layout = {"run__tensor_parallel_size": 2, "run__pipeline_parallel_size": 2}
    assert plan_batch_size(12, train__micro_batch_size=None, train__per_device_batch_size=2, **layout) == 6
    assert plan_batch_size(12, train__micro_batch_size="auto", **layout) == plan_batch_size(
        3, train__micro_batch_size="auto"
    )


@given(st.integers(1, 9), st.integers(1, 4), st.sampled_from([50, 2000, 50_000]), st.sampled_from([None, 8]))
def test_stages_are_as_balanced_as_any_division(layer_count, stage_count, vocab_size, local_window):
    stage_count, train = min(stage_count, layer_count), TrainConfig(seq_len=256)
    model = BERTConfig(n_layers=layer_count, d_model=64, n_heads=2, vocab_size=vocab_size, local_window=local_window)
    flops, stages = count_layer_flops(model, train), assign_layers(model, train, stage_count)
    assert [layer for layers in stages for layer in layers] == list(range(layer_count)) and all(stages)
    best = min(
        max(sum(flops[start:stop]) for start, stop in itertools.pairwise([0, *cuts, layer_count]))
        for cuts in itertools.combinations(range(1, layer_count), stage_count - 1)
    )
    assert len(stages) == stage_count and max(sum(flops[layer] for layer in layers) for layers in stages) <= 1.05 * best


def test_large_vocabulary_leaves_the_last_stage_fewer_layers():
    model = BERTConfig(n_layers=12, d_model=768, n_heads=12, vocab_size=250_000)
    assert assign_layers(model, TrainConfig(mask_prob=0.15), 2) == [range(8), range(8, 12)]


def test_pipeline_takes_the_largest_size_that_fills_its_stages():
    assert select_pipeline_sizes(130, [64, 16, 2], stage_count=2) == [16, 2]
    assert select_pipeline_sizes(4, [64, 16, 2], stage_count=2) == [2]


def test_weight_that_two_stages_share_is_rejected():
    model = create_small_model()
    model.blocks[1].ffn = model.blocks[0].ffn
    with pytest.raises(rampbert.UserError, match="blocks.1.ffn.up.weight belongs to no single stage"):
        check_model_can_be_split(model, [range(1), range(1, 2)])


def test_meta_model_keeps_its_buffers_and_shared_weights():
    existing = nn.Parameter(torch.ones(1, 1))

    def build_model():
        model = nn.Sequential(nn.Linear(1 << 14, 1 << 14), nn.Linear(1, 1))
        model[0].weight = model[1].weight = existing
        model.register_buffer("table", torch.arange(3), persistent=False)
        return model

    model = build_on_meta(build_model)
    assert all(parameter.is_meta for parameter in model.parameters()) and existing.item() == 1
    allocate_parameters(model, torch.device("cpu"))
    assert model[0].weight is model[1].weight and model[0].weight.is_cpu and model.table.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "customize",
    [
        lambda model: setattr(model, "teachers", [nn.Linear(2, 2)]),
        lambda model: model.register_buffer("projection", torch.randn(2), persistent=False),
        lambda model: setattr(model, "initial_bias", model.head.bias.detach().clone()),
        lambda model: model.head.bias.sum().item(),
    ],
)
def test_model_that_a_state_dict_cannot_restore_is_not_built_on_meta(customize):
    def build_model():
        customize(model := create_small_model())
        return model

    rng_state = torch.get_rng_state()
    assert build_on_meta(build_model) is None and build_on_meta(create_small_model).head.bias.is_meta
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    "customize, part",
    [
        (lambda model: model.blocks[1].ffn.register_forward_hook(print), "blocks.1"),
        (lambda model: setattr(model.blocks[0], "drop", nn.PReLU()), "blocks.0"),
        (lambda model: setattr(model.blocks[0], "ffn_norm", nn.InstanceNorm1d(16)), "blocks.0"),
        (lambda model: setattr(model, "encode", print), "`encode`"),
    ],
)
def test_sequence_parallelism_rejects_code_that_may_mix_positions(customize, part):
    TensorParallelPlan(model := create_small_model(), sequence_parallel=True)
    customize(model)
    with pytest.raises(rampbert.UserError, match=f"and {part} differs"):
        TensorParallelPlan(model, sequence_parallel=True)


def test_tensor_parallel_plan_does_not_keep_unsharded_weights_alive():
    plan = TensorParallelPlan(create_small_model(), sequence_parallel=False)
    weight = weakref.ref(plan.model.blocks[0].ffn.up.weight)
    plan.model.blocks[0].ffn.up.weight = nn.Parameter(torch.zeros(1))
    assert weight() is None


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.integers(0, 3), st.integers(1, 3))
def test_any_region_reads_what_the_ranks_wrote(tmp_path_factory, row_counts, first_column, rank_count):
    directory, tensor = tmp_path_factory.mktemp("shards"), torch.randn(sum(row_counts), 4)
    starts = itertools.accumulate([0, *row_counts])
    chunks = [Chunk("a/b", (start, 0), rows) for start, rows in zip(starts, tensor.split(row_counts), strict=False)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_files, "MAX_FILE_BYTES", 40)
        paths = [path for rank in range(rank_count) for path in write_chunks(chunks[rank::rank_count], directory, rank)]
    assert sorted(paths) == sorted(directory.iterdir())
    region = torch.zeros(len(tensor) // 2, 4 - first_column)
    ShardReader(directory).read_into([Chunk("a/b", (len(tensor) - len(region), first_column), region)])
    assert torch.equal(region, tensor[len(tensor) - len(region) :, first_column:])


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads the resident size from /proc")
def test_plan_matches_the_memory_of_a_simulated_rank(prepared_directory, monkeypatch):
    sizes = {"model.n_layers": 6, "model.d_model": 1024, "model.ffn_hidden_size": 2048, "data.vocab_size": 160}
    layout = {"run.tensor_parallel_size": 4, "run.parallel": "fsdp", "run.device": "cpu", "run.precision": "fp32"}
    batch = {
        "train.seq_len": 128,
        "train.max_batch_size": 128,
        "train.total_microbatches": 1,
        "run.max_rows_per_pass": 4,
    }
    config = rampbert.load_config(ROOT / "benchmarks/shapes/2b.yaml", sizes | layout | batch)
    (result,) = simulate_layout(config, world_size=64)
    monkeypatch.setenv("WORLD_SIZE", "64")
    (planned,) = rampbert.plan(rampbert.load_config(config, {"data.train_path": prepared_directory}))["memory_per_rank"]
    assert planned["total_mb"] == pytest.approx(1e3 * result["measured_gb"], rel=0.25)
    # In each of two passes, a block all-reduces twice forward and twice backward. FSDP reduces each block and the root.
    assert result["calls"]["allreduce"] == 2 * (6 * 4 + 2) + 2 and result["calls"]["reducescatter"] == 7
