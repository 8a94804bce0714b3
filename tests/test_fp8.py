"""`run.precision=fp8`, from a model's gradients to whole runs. On a CPU, PyTorch emulates the FP8 matmuls."""

import copy
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, assert_same_run, create_small_model, get_metric_values, patch_train_step, train_until
from test_train_step import create_batch
from torch import nn

import rampbert
from rampbert.distributed.context import DistributedContext
from rampbert.kernels.dispatch import OPERATIONS, set_backends
from rampbert.kernels.fp8.projection import AMAX, GRADIENT, INPUT, SCALE, WEIGHT
from rampbert.model.encoder import BERT, Block, FeedForward
from rampbert.model.fp8 import STANDARD_SOURCE_HASH, apply_fp8, compute_source_hash
from rampbert.optim.fp8_scaler import HISTORY_LENGTH, Fp8Scaler
from rampbert.training.runtime import resolve_runtime

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs a GPU with FP8"
)
FP8_OPTIONS = {"run__precision": "fp8", "run__device": DEVICE}
LOSS_WEIGHT = torch.tensor(1.0, device=DEVICE)


def create_model(arch="modern", **options):
    sizes = {"d_model": 32, "ffn_hidden_size": 40, "n_layers": 3, "init_std": 0.1}
    return create_small_model(arch, **sizes | options).to(DEVICE)


def compute_fp8_gradient_errors(model):
    """The relative error of each FP8 gradient against plain PyTorch's in fp32, and the calls of `nn.Linear`s."""
    reference, batch = copy.deepcopy(model), {k: v.to(DEVICE) for k, v in create_batch(*[3, 2] * 8).items()}
    reference(**batch).backward()
    backend = "triton" if DEVICE == "cuda" else "torch"
    set_backends(model, dict.fromkeys(OPERATIONS, backend))
    with apply_fp8(model, backend) as fp8:
        scaler = Fp8Scaler(fp8, DistributedContext())
        with scaler.activate(LOSS_WEIGHT), torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            model(**batch).backward()
        assert (fp8.scaling[..., AMAX] > 0).all() and scaler.saturation_count == 0
    assert not any({"forward", "loss_function"} & set(vars(module)) for module in model.modules())
    pairs = zip(model.named_parameters(), reference.parameters(), strict=True)
    return {name: ((p.grad - r.grad).norm() / r.grad.norm()).item() for (name, p), r in pairs}


@pytest.mark.parametrize("arch", ["modern", "classic"])
def test_gradients_match_fp32_to_fp8_precision(arch, capsys):
    errors = compute_fp8_gradient_errors(create_model(arch, layer_pattern="LG", local_window=4))
    assert min(errors[f"blocks.{layer}.ffn.up.weight"] for layer in range(3)) > 0.02 and max(errors.values()) < 0.3
    assert ("not standard" in capsys.readouterr().err) == (arch == "classic")


class SquaredFeedForward(FeedForward):
    def forward(self, x):
        return self.out(self.up(x).chunk(2, -1)[0] ** 2)


def subclass_feed_forward(model, monkeypatch):
    model.blocks[1].ffn = SquaredFeedForward(model.config).to(DEVICE)


def add_hook(model, monkeypatch):
    model.blocks[1].attention.register_forward_hook(lambda module, inputs, output: -output)


def replace_norm(model, monkeypatch):
    model.blocks[1].ffn_norm = nn.RMSNorm(32, device=DEVICE)


def edit_activation(model, monkeypatch):
    monkeypatch.setattr("rampbert.model.encoder.geglu", lambda x, _: F.silu(x[..., :40]) * x[..., 40:])


def edit_gradient(model, monkeypatch):
    forward = FeedForward.forward
    monkeypatch.setattr(FeedForward, "forward", lambda self, x: forward(self, (x + x.detach()) / 2))


@pytest.mark.parametrize(
    "edit, unfused_count",
    [(subclass_feed_forward, 1), (add_hook, 1), (replace_norm, 1), (edit_activation, 3), (edit_gradient, 3)],
)
def test_edited_block_runs_its_own_code(edit, unfused_count, monkeypatch, capsys):
    edit(model := create_model(), monkeypatch)
    assert max(compute_fp8_gradient_errors(model).values()) < 0.3
    assert f"{unfused_count} blocks are not standard" in capsys.readouterr().err


def test_source_hash_is_current():
    assert compute_source_hash() == STANDARD_SOURCE_HASH, "apply the edit to _run_fused_block too, and update the hash"


@pytest.mark.parametrize(
    "edit",
    [
        subclass_feed_forward,
        add_hook,
        replace_norm,
        lambda model, _: setattr(model.blocks[1].attention, "dropout", 0.5),
    ],
)
def test_block_that_a_callback_edits_runs_its_own_code(edit, monkeypatch):
    model, input_ids = create_model(), torch.randint(50, (4, 8), device=DEVICE)
    with apply_fp8(model, "torch") as fp8, torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
        edit(model, monkeypatch)
        torch.manual_seed(0)
        expected = model(input_ids)
        torch.manual_seed(0)
        with (
            Fp8Scaler(fp8, DistributedContext()).activate(LOSS_WEIGHT),
            patch.object(fp8, "_run_fused_block", wraps=fp8._run_fused_block) as fused,
        ):
            assert (model(input_ids) - expected).norm() < 0.15 * expected.norm()
    assert [call.args[0] for call in fused.call_args_list] == [model.blocks[0], model.blocks[2]]


def test_subclass_without_changes_and_with_dropout_is_fused(capsys):
    model_class = type("Model", (BERT,), {"block_class": type("UnchangedBlock", (Block,), {})})
    with apply_fp8(model_class(create_model(dropout=0.1).config).to(DEVICE), "torch"):
        assert capsys.readouterr().err == ""


def test_scales_follow_the_amax_history_and_the_loss_weight():
    with apply_fp8(create_model(), "torch") as fp8:
        scaler = Fp8Scaler(fp8, DistributedContext())
        nn.init.constant_(next(iter(fp8.projections)).weight, -3.0)

        def take_step(input_amax, gradient_amax=0.0, loss_weight=1.0, **options):
            with scaler.activate(LOSS_WEIGHT * loss_weight, **options):
                fp8.scaling[0, INPUT, AMAX], fp8.scaling[0, GRADIENT, AMAX] = input_amax, gradient_amax
            return fp8.scaling[0, :, SCALE].tolist()

        take_step(1000.0, is_calibration=True)
        assert take_step(1.0, 0.5)[:GRADIENT] == [1 / 8, 128] and scaler.saturation_count == 0  # 448 / 2000, 448 / 3
        assert take_step(1.0, loss_weight=1 / 4)[GRADIENT] == 16384  # 57344 / (16 × 0.5 / 4)
        take_step(5000.0, is_calibration=True)  # as after a resume, when it must change nothing
        assert [take_step(1.0)[INPUT] for _ in range(HISTORY_LENGTH)][-3:] == [1 / 8, 128, 128]
        take_step(3.6)  # 3.6 × 128 > 448
        take_step(torch.inf)
        assert take_step(1.0)[: WEIGHT + 1] == [32, 128] and scaler.saturation_count == 2


def test_run_follows_bf16_and_exports_fp32_weights(make_tiny_config):
    options = {"train__max_steps": 60, "train__epochs": None, "run__device": DEVICE}
    fp8_run, bf16_run = (rampbert.train(make_tiny_config(run__precision=p, **options)) for p in ("fp8", "bf16"))
    losses, expected = get_metric_values(fp8_run.metrics), get_metric_values(bf16_run.metrics)
    assert losses != expected and losses == pytest.approx(expected, abs=0.05) and losses[-1] < losses[0] - 1
    (val_loss,), (expected_val_loss,) = (get_metric_values(run.metrics, "val_loss") for run in (fp8_run, bf16_run))
    assert val_loss == pytest.approx(expected_val_loss, abs=0.02)
    assert rampbert.evaluate(fp8_run.dir)["val_loss"] == pytest.approx(val_loss, abs=1e-3)
    exported, expected_export = (rampbert.load_model(run.dir).state_dict() for run in (fp8_run, bf16_run))
    assert {k: v.dtype for k, v in exported.items()} == {k: v.dtype for k, v in expected_export.items()}


RESUME_VARIANTS = {
    "muon": {"model__dropout": 0.1, "train__optimizer": "Muon", "train__document_attention": True},
    "classic": {"model__arch": "classic", "train__negatives": 20},
}


@pytest.mark.parametrize("variant", RESUME_VARIANTS)
def test_resumed_run_matches_uninterrupted_run(make_tiny_config, variant):
    options = FP8_OPTIONS | RESUME_VARIANTS[variant]
    uninterrupted = rampbert.train(make_tiny_config(**options))
    train_until(make_tiny_config(run__dir="run", **options), 3)
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run", **options)).dir, uninterrupted.dir)
    assert_same_run(rampbert.train(make_tiny_config(run__recompute=True, **options)).dir, uninterrupted.dir)


def test_saturation_is_counted_and_the_scales_recover(make_tiny_config):
    def amplify_norm(train_step):
        train_step.model.blocks[0].ffn_norm.weight.data *= 10

    with patch_train_step(amplify_norm, [6]):
        counts = get_metric_values(rampbert.train(make_tiny_config(**FP8_OPTIONS)).metrics, "fp8_saturations")
    assert counts[4] + 2 <= counts[5] and counts[6] == counts[7]


def test_auto_is_never_fp8_and_an_older_gpu_is_rejected(make_tiny_config, monkeypatch):
    monkeypatch.setattr("rampbert.training.runtime.resolve_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr("torch.cuda.get_device_name", lambda _: "A100")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    assert resolve_runtime(make_tiny_config(run__precision="auto").run).precision == "bf16"
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (8, 0))
    with pytest.raises(rampbert.UserError, match="run.precision=fp8 needs .* not A100"):
        resolve_runtime(make_tiny_config(run__precision="fp8").run)
