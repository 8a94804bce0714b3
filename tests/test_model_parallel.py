"""Tensor, sequence and pipeline parallelism on CPU ranks. The oracle is the same run in one process."""

import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from distributed_helpers import (
    MODEL_CLASSES,
    assert_runs_close,
    copy_run_at_step,
    launch_jobs,
    read_rank_results,
    train_variant,
)
from helpers import assert_same_run, get_metric_values, load_weights, patch_train_step, read_metrics, write_config_file
from safetensors.torch import load_file

import rampbert

pytestmark = pytest.mark.xdist_group("model_parallel")  # so that one worker launches the ranks

# The batch grows from 5 to 15 sequences. No size is even, and FSDP cuts the QKV and GLU weights inside their parts.
OPTIONS = {
    "model__n_layers": 3,
    "model__n_heads": 4,
    "model__ffn_hidden_size": 44,
    "train__micro_batch_size": 5,
    "train__max_batch_size": 15,
    "train__max_steps": 6,
    "train__eps": 1e-5,
    "train__max_grad_norm": 0.5,
    "run__max_val_seqs": 31,
    "run__val_interval": 3,
}
RECIPES = {
    "adam": {},
    "even-layers": {"model__n_layers": 4},
    "muon": {"train__optimizer": "Muon", "train__muon_normalize_rows": True, "model__arch": "classic"},
    "negatives": {"train__negatives": 20, "train__document_attention": True, "train__fused": False},
    "short": {"train__max_steps": 2, "train__max_batch_size": 5, "run__max_val_seqs": 2},
    "dropout": {"model__dropout": 0.3, "model__arch": "classic"},
} | {variant: {} for variant in [*MODEL_CLASSES, "RowRmsProp"]}
TENSOR, PIPELINE, FSDP = {"run__tensor_parallel_size": 2}, {"run__pipeline_parallel_size": 2}, {"run__parallel": "fsdp"}
SEQUENCE = TENSOR | {"run__sequence_parallel": True}
LAYOUTS = {  # the number of ranks, and the options
    "fsdp": (2, FSDP),
    "tensor": (2, TENSOR),
    "sequence": (2, SEQUENCE),
    "pipeline": (2, PIPELINE),
    "tensor-fsdp": (4, TENSOR | FSDP),
    "pipeline-ddp": (4, PIPELINE),
    "tensor-pipeline": (4, TENSOR | PIPELINE),
    "sequence-ddp": (4, SEQUENCE),
    "pipeline-fsdp": (4, PIPELINE | FSDP),
    "recomputed-pipeline": (2, PIPELINE | {"run__recompute": True}),
    "triton-sequence": (2, SEQUENCE | {"run__kernels": "triton"}),
    "compiled-sequence-pipeline": (4, SEQUENCE | PIPELINE | {"run__compile": True, "run__recompute": True}),
    "four-stages": (4, {"run__pipeline_parallel_size": 4}),
}
MAIN_LAYOUTS = ["tensor", "sequence", "pipeline", "tensor-fsdp", "pipeline-ddp", "tensor-pipeline"]
CASES = [
    *((layout, "adam") for layout in [*MAIN_LAYOUTS, "fsdp", "sequence-ddp", "pipeline-fsdp"]),
    ("pipeline", "even-layers"),
    ("four-stages", "even-layers"),
    *((layout, "muon") for layout in ["fsdp", "recomputed-pipeline", "tensor-fsdp"]),
    ("tensor", "negatives"),
    ("triton-sequence", "short"),
    ("compiled-sequence-pipeline", "short"),
    ("tensor-pipeline", "CustomBlockBERT"),
    ("tensor", "AuxiliaryLossBERT"),
    ("tensor", "SharedWeightBERT"),
    ("pipeline-ddp", "FrozenStageBERT"),
    ("tensor", "RowRmsProp"),
]
SAVE_STEP = 3
BERT_SIZES = {
    "vocab_size": 161,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}


@pytest.fixture(scope="module")
def make_config(make_tiny_config):
    def make(recipe, directory, **options):
        options = OPTIONS | RECIPES[recipe] | options
        if "model__init_from" in options:  # the weights set the sizes
            options = {key: value for key, value in options.items() if key not in OPTIONS or "model__" not in key}
        return make_tiny_config(**options, run__dir=directory)

    return make


@pytest.fixture(scope="module")
def runs_root(make_config, prepared_directory, tmp_path_factory):
    """Run all jobs, on two ranks and then on four. Return the parent of their run directories."""
    root, jobs = tmp_path_factory.mktemp("layouts"), {2: [], 4: []}

    def add_job(name, layout, recipe, options=None, suffix="", **job_options):
        rank_count, layout_options = LAYOUTS[layout]
        config = make_config(recipe, root / name, **layout_options | (options or {}))
        job_options |= {"variant": recipe, "fp32_muon": True}
        jobs[rank_count].append(
            {"config_path": str(write_config_file(config, root / f"{name}{suffix}.yaml")), **job_options}
        )

    with patch("torch.cpu.get_capabilities", dict):  # Muon in fp32
        for recipe in set(RECIPES) - {"dropout"}:
            train_variant(make_config(recipe, root / recipe), recipe)
    for layout, recipe in CASES:
        add_job(f"{layout}-{recipe}", layout, recipe)
    # Each layout resumes from the checkpoint that the previous one's run saved at SAVE_STEP.
    for source, layout in zip(["", *MAIN_LAYOUTS], MAIN_LAYOUTS, strict=False):
        add_job(f"resumed-{layout}", layout, "adam", copy_from=[str(root / f"{source}-adam".lstrip("-")), SAVE_STEP])
    add_job("resumed-last", "tensor-fsdp", "adam", copy_from=[str(root / "tensor-pipeline-adam"), SAVE_STEP])
    add_job("resumed-muon", "tensor-pipeline", "muon", copy_from=[str(root / "tensor-fsdp-muon"), SAVE_STEP])
    add_job("resumed-RowRmsProp", "fsdp", "RowRmsProp", copy_from=[str(root / "tensor-RowRmsProp"), SAVE_STEP])
    for layout in ("tensor", "sequence", "pipeline"):
        add_job(f"{layout}-dropout", layout, "dropout")
    add_job("recomputed-dropout", "tensor", "dropout", {"run__recompute": True})
    add_job("resumed-dropout", "sequence", "dropout", copy_from=[str(root / "sequence-dropout"), SAVE_STEP])
    add_job("corrupt", "pipeline", "adam", copy_from=[str(root / "tensor-adam"), 6], corrupt=True)
    # The source has a pooler and no head. The run resumes from shards, and stops early at the weights of step 1.
    source = transformers.BertModel(transformers.BertConfig(**BERT_SIZES))
    source.save_pretrained(root / "source")
    shutil.copy(prepared_directory / "tokenizer.json", root / "source")
    adaptation = {"model__init_from": root / "source", "run__val_interval": 1, "train__early_stop_patience": 2}
    add_job("adapted", "tensor", "adam", adaptation, stop_after=2, val_losses=[9, 2, 3])
    add_job("adapted", "pipeline", "adam", adaptation, suffix="-resumed", val_losses=[4, 4])
    add_job("nan", "pipeline", "adam", nan_steps=[3])
    add_job("overridden-forward", "pipeline", "AuxiliaryLossBERT")
    add_job("custom-sequence", "sequence", "CustomBlockBERT")
    for rank_count, rank_jobs in jobs.items():
        launch_jobs(root, rank_jobs, rank_count)
    return root


@pytest.mark.parametrize("layout, recipe", CASES)
def test_layout_matches_single_process(runs_root, layout, recipe):
    assert_runs_close(runs_root / f"{layout}-{recipe}", runs_root / recipe, MODEL_CLASSES.get(recipe, rampbert.BERT))
    first, *others = (result["records"] for result in read_rank_results(runs_root, f"{layout}-{recipe}"))
    assert others == [first] * (LAYOUTS[layout][0] - 1)


@pytest.mark.parametrize("layout", MAIN_LAYOUTS)
def test_export_loads_in_transformers(runs_root, layout):
    assert len(set(get_metric_values(read_metrics(runs_root / f"{layout}-adam"), "batch_size"))) == 3
    model = transformers.AutoModelForMaskedLM.from_pretrained(runs_root / f"{layout}-adam/final")
    input_ids = torch.randint(5, 160, (2, 16))
    expected = rampbert.load_model(runs_root / "adam")(input_ids)
    torch.testing.assert_close(model(input_ids).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [*MAIN_LAYOUTS, "last", "muon", "RowRmsProp"])
def test_run_finishes_in_another_layout(runs_root, name):
    assert_runs_close(runs_root / f"resumed-{name}", runs_root / (name if name in RECIPES else "adam"))
    assert get_metric_values(read_rank_results(runs_root, f"resumed-{name}")[0]["records"], "step")[0] == SAVE_STEP + 1


@pytest.mark.parametrize("layout, recipe", [(layout, "adam") for layout in MAIN_LAYOUTS] + [("tensor-fsdp", "muon")])
def test_run_finishes_in_one_process(runs_root, make_config, monkeypatch, layout, recipe):
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)
    copy_run_at_step(runs_root / f"{layout}-{recipe}", SAVE_STEP, Path("run"))
    rampbert.train(make_config(recipe, "run"))
    assert_runs_close("run", runs_root / recipe)


@pytest.mark.parametrize("layout, recipe", [("tensor-fsdp", "muon"), ("pipeline-ddp", "adam")])
def test_checkpoint_holds_each_plain_tensor_once(runs_root, layout, recipe):
    checkpoint, expected_checkpoint = (
        runs_root / name / "checkpoints/step-00000006" for name in (f"{layout}-{recipe}", recipe)
    )
    expected_trainer_tensors = load_file(expected_checkpoint / "trainer.safetensors")
    expected_trainer_tensors.pop("noise_scale/means")  # which depends on the passes
    for name, expected in [("model", load_weights(expected_checkpoint)), ("trainer", expected_trainer_tensors)]:
        actual = {key: torch.zeros_like(tensor) for key, tensor in expected.items()}
        dcp.load(actual, storage_reader=dcp.HuggingFaceStorageReader(str(checkpoint / f"{name}_shards")), no_dist=True)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
        stored = [load_file(path) for path in (checkpoint / f"{name}_shards").iterdir()]
        for key, tensor in expected.items():
            assert sum(file[key].numel() for file in stored if key in file) == tensor.numel()


@pytest.mark.parametrize("layout", ["fsdp", "tensor", "pipeline"])
def test_two_ranks_each_hold_and_save_about_half(runs_root, layout):
    recipe = "even-layers" if layout == "pipeline" else "adam"
    weights = load_weights(runs_root / recipe)
    whole_bytes = 3 * sum(tensor.nbytes for tensor in weights.values())  # with Adam's two moments
    tied_bytes = 3 * weights["embeddings.tokens.weight"].nbytes * (layout == "pipeline")
    for observed in read_rank_results(runs_root, f"{layout}-{recipe}", "observed.json"):
        assert observed["state_bytes"] == pytest.approx((whole_bytes + tied_bytes) / 2, rel=0.06)
        assert 0.4 * whole_bytes < observed["saved_bytes"] < 0.6 * whole_bytes
        assert observed["save_collectives"] == []


def test_muon_orthogonalizes_each_matrix_on_one_rank(runs_root):
    counts = [observed["orthogonalized"] for observed in read_rank_results(runs_root, "fsdp-muon", "observed.json")]
    assert sum(counts) == 3 * 4 + 1 and min(counts) >= 5


def test_dropout_is_shared_by_replicated_activations_only(runs_root):
    first, second = read_rank_results(runs_root, "tensor-dropout", "observed.json")
    assert first["residual_masks"] == second["residual_masks"]
    assert first["head_masks"] and not set(first["head_masks"]) & set(second["head_masks"])
    assert first["plain_checksums"] == second["plain_checksums"] != {}

    first, second = read_rank_results(runs_root, "sequence-dropout", "observed.json")
    is_shared = [a == b for a, b in zip(first["residual_masks"], second["residual_masks"], strict=True)]
    assert is_shared == [True, False, False, False, False, True, True]  # the embeddings, then two for each block
    assert first["plain_checksums"] == second["plain_checksums"]

    first, second = read_rank_results(runs_root, "pipeline-dropout", "observed.json")
    assert not set(first["residual_masks"]) & set(second["residual_masks"])


def test_dropout_is_reproduced_by_resuming_and_by_recomputation(runs_root):
    assert_same_run(runs_root / "resumed-dropout", runs_root / "sequence-dropout")
    assert_runs_close(runs_root / "recomputed-dropout", runs_root / "tensor-dropout")


def test_embedding_stays_tied_across_stages(runs_root):
    first, last = read_rank_results(runs_root, "pipeline-adam", "observed.json")
    assert first["plain_checksums"].keys() & last["plain_checksums"].keys() == {"embeddings.tokens.weight"}
    assert first["plain_checksums"]["embeddings.tokens.weight"] == last["plain_checksums"]["embeddings.tokens.weight"]


def test_noise_scale_matches_single_process(runs_root, make_config):
    # The pipeline's passes have one sequence. It measures step 5 alone, so the single process drops the earlier ones.
    with patch_train_step(lambda train_step: train_step.noise_scale.means.zero_(), [5]):
        run = rampbert.train(make_config("adam", "run", run__max_rows_per_pass=1))
    expected = get_metric_values(run.metrics, "noise_scale")[4]
    assert get_metric_values(read_metrics(runs_root / "tensor-pipeline-adam"), "noise_scale") == [
        pytest.approx(expected, rel=1e-3)
    ]


def test_nan_on_last_stage_skips_the_step_on_both(runs_root):
    assert get_metric_values(read_metrics(runs_root / "nan"), "skipped_steps") == [0, 0, 1, 1, 1, 1]
    assert all(tensor.isfinite().all() for tensor in load_weights(runs_root / "nan").values())


def test_corrupt_shard_falls_back_to_the_previous_checkpoint(runs_root):
    assert_runs_close(runs_root / "corrupt", runs_root / "adam")
    with pytest.raises(rampbert.UserError, match="model_shards/shard-00002.*is corrupt"):
        rampbert.load_model(runs_root / "corrupt/checkpoints/damaged-step-00000006")


def test_adaptation_keeps_the_pooler_and_exports_the_best_step(runs_root):
    run_directory = runs_root / "adapted"
    assert get_metric_values(read_metrics(run_directory), "val_loss") == [9, 2, 3, 4]
    best_weights = load_weights(run_directory / "checkpoints/step-00000001")
    torch.testing.assert_close(load_weights(run_directory), best_weights, atol=0, rtol=0)
    pooler = load_file(run_directory / "final/model.safetensors")["bert.pooler.dense.weight"]
    assert torch.equal(pooler, load_file(runs_root / "source/model.safetensors")["pooler.dense.weight"])


def test_commands_read_a_sharded_checkpoint(runs_root):
    checkpoint = runs_root / "tensor-pipeline-adam/checkpoints/step-00000006"
    rampbert.export(checkpoint, "export")
    torch.testing.assert_close(load_weights("export"), load_weights(runs_root / "tensor-pipeline-adam"), atol=0, rtol=0)
    expected = get_metric_values(read_metrics(runs_root / "adam"), "val_loss")[-1]
    assert rampbert.evaluate(checkpoint)["val_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "name, message",
    [
        ("overridden-forward", "run.pipeline_parallel_size must be 1 for AuxiliaryLossBERT, which overrides `forward`"),
        ("custom-sequence", "run.sequence_parallel needs the standard model, and blocks.0 differs"),
    ],
)
def test_model_that_cannot_be_split_is_rejected_on_every_rank(runs_root, name, message):
    assert [message in result["error"] for result in read_rank_results(runs_root, name)] == [True, True]
    assert not (runs_root / name).exists()


def test_sigkill_during_a_save_loses_only_that_checkpoint(runs_root, make_config):
    config_path = write_config_file(make_config("adam", "run", **TENSOR))
    with pytest.raises(subprocess.CalledProcessError):
        launch_jobs(Path.cwd(), [{"config_path": config_path, "kill_in_save": 6}], rank_count=2)
    (draft,) = Path("run/checkpoints").glob(".step-00000006.*")
    assert list(draft.glob("model_shards/*")) and [path.name for path in Path("run").glob("checkpoints/step-*")] == [
        "step-00000003"
    ]
    rampbert.train(make_config("adam", "run"))
    assert_runs_close("run", runs_root / "adam")
    assert not draft.exists()
