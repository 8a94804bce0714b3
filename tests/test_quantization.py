"""Quantization-aware training and quantized exports, against torchao's own modules and stock `transformers`."""

import copy
import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import (
    CHILD_ENV,
    create_small_model,
    generate_sentences,
    get_metric_values,
    patch_train_step,
    run_cli_expecting_error,
    run_cli_json,
    write_config_file,
)
from safetensors.torch import load_file, save_file
from torch import nn

import rampbert
from rampbert.cli import main
from rampbert.model.architectures import ARCHITECTURES
from rampbert.model.hf_export import export_model
from rampbert.model.quantization import apply_fake_quantization, is_quantized_at
from rampbert.training.python_state import take_snapshot

torchao = pytest.importorskip("torchao")
QAT_OPTIONS = {"train__quantization": "int4", "train__quantization_frac": 0.5, "train__anneal_batch_size": False}
QAT_OPTIONS |= {"run__val_interval": 4, "run__save_interval": 4}


@pytest.fixture(scope="module")
def qat_run(make_tiny_config, tmp_path_factory):
    return rampbert.train(make_tiny_config(run__dir=tmp_path_factory.mktemp("qat"), **QAT_OPTIONS))


def create_torchao_config(weight_dtype):
    quantization = torchao.quantization
    return quantization.Int8DynamicActivationIntxWeightConfig(getattr(torch, weight_dtype), quantization.PerAxis(0))


def assert_nearly_equal(actual, expected, unquantized):
    """Rounding flips a few activations, so the bound is relative to the effect of quantization."""
    assert (actual - expected).abs().median() < 0.05 * (unquantized - expected).abs().median()


@pytest.mark.parametrize("weight_dtype", ["int8", "int4"])
def test_fake_quantization_matches_torchao_qat(weight_dtype):
    model, input_ids = create_small_model(init_std=0.3).eval(), torch.randint(50, (4, 12))
    reference, unquantized, names = copy.deepcopy(model), model(input_ids), list(model.state_dict())
    qat_config = torchao.quantization.qat.QATConfig(create_torchao_config(weight_dtype), step="prepare")
    torchao.quantize_(reference.blocks, qat_config)
    with apply_fake_quantization(model, weight_dtype):
        snapshot = take_snapshot(model)
        assert_nearly_equal(model(input_ids), reference(input_ids), unquantized)
        assert take_snapshot(model) == snapshot  # or the pass could not be a CUDA graph
        assert list(model.state_dict()) == names
    assert torch.equal(model(input_ids), unquantized)


def test_gradient_passes_straight_through_the_rounding():
    model = create_small_model()
    linear, x = model.blocks[0].attention.out, torch.randn(5, 16, requires_grad=True)
    with apply_fake_quantization(model, "int4"):
        linear(x).sum().backward()
    scale = linear.weight.detach().abs().amax(1, keepdim=True) / 7.5
    rounded_weight = (linear.weight.detach() * (1 / scale)).round().clamp(-8, 7) * scale
    torch.testing.assert_close(x.grad, rounded_weight.sum(0).expand(5, -1))
    torch.testing.assert_close(linear.weight.grad, x.detach().sum(0).expand(16, -1), atol=0.05, rtol=0)


def test_quantization_covers_the_final_fraction():
    for count in range(11):
        assert sum(is_quantized_at(step / 10, count / 10) for step in range(1, 11)) == count


def test_run_is_unchanged_until_quantization_starts(qat_run, make_tiny_config):
    plain_run = rampbert.train(make_tiny_config(train__anneal_batch_size=False))
    losses = zip(get_metric_values(qat_run.metrics), get_metric_values(plain_run.metrics), strict=True)
    assert [loss == expected for loss, expected in losses] == [True] * 4 + [False] * 4
    assert "quantization_config" not in json.loads((qat_run.dir / "final/config.json").read_text())


def test_eval_repeats_the_runs_validation(qat_run, capsys):
    before, after = get_metric_values(qat_run.metrics, "val_loss")
    report = rampbert.evaluate(qat_run.dir / "checkpoints/step-00000004")
    assert report["val_loss"] == pytest.approx(before, abs=1e-6) and "quantization" not in report
    report = run_cli_json(capsys, "eval", qat_run.dir)
    assert report["val_loss"] == pytest.approx(after, abs=1e-6) and report["quantization"] == "int4"
    unquantized = run_cli_json(capsys, "eval", qat_run.dir, "--quantize=none")
    assert unquantized["val_loss"] != report["val_loss"] and "quantization" not in unquantized


def test_compiled_run_matches_eager_run(qat_run, make_tiny_config, monkeypatch):
    compile_function = torch.compile  # Inductor would take a minute; tracing alone checks the guards and graph breaks
    monkeypatch.setattr(
        torch, "compile", lambda forward, **_: compile_function(forward, backend="eager", dynamic=False, fullgraph=True)
    )
    compiled_run = rampbert.train(make_tiny_config(run__compile=True, **QAT_OPTIONS))
    assert get_metric_values(compiled_run.metrics) == pytest.approx(get_metric_values(qat_run.metrics), abs=1e-5)


def test_enabling_quantization_invalidates_a_cuda_graph(make_tiny_config):
    snapshots = []

    def install_mock_graph(train_step):
        snapshots.append(take_snapshot(train_step.model))
        train_step.cuda_graph = Mock(is_enabled=False)
        train_step.cuda_graph.drop_stale_graphs = lambda: snapshots.append(take_snapshot(train_step.model))

    with patch_train_step(install_mock_graph, [4]):
        rampbert.train(make_tiny_config(**QAT_OPTIONS))
    flags = [[value for path, value in snapshot.items() if path.endswith("is_enabled")] for snapshot in snapshots]
    assert flags == [["False"], ["True"]]


@pytest.mark.parametrize(("arch", "weight_dtype"), [*((arch, "int8") for arch in ARCHITECTURES), ("modern", "int4")])
def test_export_matches_the_fake_quantized_model_in_transformers(arch, weight_dtype, tokenizer, prepared_directory):
    model = create_small_model(arch, vocab_size=tokenizer.get_vocab_size(), init_std=0.3).eval()
    export_model(model, tokenizer, "fp32")
    assert main(["export", "fp32", "--out", "out", "--quantize", weight_dtype]) == 0
    stored = load_file("out/model.safetensors")
    block_weight_count = sum(weight.numel() for weight in model.blocks.parameters() if weight.ndim == 2)
    assert sum(tensor.numel() for name, tensor in stored.items() if name.endswith("qdata")) == block_weight_count

    hf_model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained("out", output_loading_info=True)
    assert not any(loading_info.values())
    input_ids = torch.randint(10, 100, (4, 12))
    unquantized = model(input_ids)
    with apply_fake_quantization(model, weight_dtype):
        assert_nearly_equal(hf_model(input_ids).logits, model(input_ids), unquantized)

    options = {"data": prepared_directory, "seq_len": 16, "max_seqs": 32, "precision": "fp32"}
    expected_report = rampbert.evaluate("fp32", quantize=weight_dtype, **options)
    assert rampbert.evaluate("out", **options) == pytest.approx(expected_report, abs=1e-6)
    text = "the old fox sleeps in the [MASK]"
    expected_score = transformers.pipeline("fill-mask", "out")(text)[0]["score"]
    assert rampbert.fill("out", text)[0][0]["probability"] == pytest.approx(expected_score, rel=0.02)


@pytest.mark.parametrize("quantization_frac", [0, 1])
def test_finetune_scores_the_classifier_that_export_quantizes(qat_run, quantization_frac):
    stats = pytest.importorskip("scipy.stats")
    texts = list(generate_sentences(100))
    for name, lines in [("train", texts[:60]), ("val", texts[60:])]:
        Path(f"{name}.jsonl").write_text("\n".join(json.dumps({"text": x, "label": len(x) / 41}) for x in lines))
    options = {"data": "train.jsonl", "val": "val.jsonl", "seeds": 1, "precision": "fp32", "regression": True}
    rampbert.finetune(qat_run.dir, out="plain", **options)
    report = rampbert.finetune(
        qat_run.dir, out="fp32", quantization="int4", quantization_frac=quantization_frac, **options
    )
    weights = [Path(name, "model.safetensors").read_bytes() for name in ("plain", "fp32")]
    assert (weights[0] == weights[1]) == (quantization_frac == 0)
    rampbert.export("fp32", "out", quantize="int4")
    outputs = transformers.pipeline("text-classification", "out")(texts[60:], function_to_apply="none")
    expected = stats.pearsonr([output["score"] for output in outputs], list(map(len, texts[60:]))).statistic
    assert report["results"][1]["mean"] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--train.quantization=int8", "--run.precision=fp8"], "conflicts with run.precision=fp8"),
        (["--train.quantization_frac=0.5"], "no effect without train.quantization"),
        (
            ["--train.quantization=int8", "--train.quantization_frac=0.5", "--train.early_stop_patience=1"],
            "could select",
        ),
    ],
)
def test_conflicting_keys_are_rejected(make_tiny_config, capsys, flags, message):
    assert message in run_cli_expecting_error(capsys, "train", write_config_file(make_tiny_config()), *flags)


def test_missing_torchao_is_an_error(qat_run, make_tiny_config, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    for argv in (
        ["train", write_config_file(make_tiny_config(**QAT_OPTIONS))],
        ["export", qat_run.dir, "--out=out", "--quantize=int8"],
        ["finetune", qat_run.dir, "--quantization=int8"],
        ["eval", qat_run.dir],
    ):
        assert "pip install torchao" in run_cli_expecting_error(capsys, *argv)


def test_finetuning_a_quantized_export_saves_an_fp32_classifier(qat_run):
    rampbert.export(qat_run.dir, "int8", quantize="int8")
    records = [json.dumps({"text": text, "label": text.split()[2]}) for text in generate_sentences(40)]
    Path("data.jsonl").write_text("\n".join(records))
    rampbert.finetune("int8", data="data.jsonl", seeds=1, epochs=1, out="out")
    assert "quantization_config" not in json.loads(Path("out/config.json").read_text())
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.float32}


def test_invalid_exports_are_rejected(qat_run, capsys):
    assert "int8 or int4" in run_cli_expecting_error(capsys, "export", qat_run.dir, "--out=out", "--quantize=int2")
    rampbert.export(qat_run.dir, "out", quantize="int8")
    assert "already quantized" in run_cli_expecting_error(capsys, "export", "out", "--out=again")
    assert "already quantized" in run_cli_expecting_error(capsys, "eval", "out", "--quantize=int4")
    tensors = load_file("out/model.safetensors")
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items() if "scale" not in name}, "out/model.safetensors"
    )
    assert "lacks one scale" in run_cli_expecting_error(capsys, "fill", "out", "[MASK]")
    config_path = Path("out/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"quantization_config": {"bits": 4}}))
    assert "quantization_config" in run_cli_expecting_error(capsys, "fill", "out", "[MASK]")


def test_linear_layer_with_its_own_forward_is_rejected():
    class ScaledLinear(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = create_small_model()
    model.blocks[1].ffn.out = ScaledLinear(24, 16)
    with pytest.raises(rampbert.UserError, match="blocks.1.ffn.out"), apply_fake_quantization(model, "int8"):
        pass


IMPORT_SCRIPT = """
import sys, rampbert
rampbert.evaluate(sys.argv[1], quantize="none")
assert "torchao" not in sys.modules
rampbert.evaluate(sys.argv[1])
assert "torchao" in sys.modules
"""


def test_torchao_is_imported_on_demand_and_silently(qat_run):
    result = subprocess.run([sys.executable, "-c", IMPORT_SCRIPT, qat_run.dir], env=CHILD_ENV, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")
