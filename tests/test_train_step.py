import copy

import pytest
import torch
from helpers import DEVICE, create_small_model

from rampbert.config import Config, TrainConfig
from rampbert.distributed.context import DistributedContext
from rampbert.distributed.parallelize import parallelize_model
from rampbert.training.runtime import Runtime
from rampbert.training.train_step import TrainStep

CPU = torch.device("cpu")


def create_train_step(model, runtime=None, **options):
    """Return a TrainStep that takes one step's micro-batches as a list."""
    defaults = {"total_microbatches": 1, "weight_decay": 0.1, "eps": 1e-4, "micro_batch_size": 4, "seq_len": 20}
    config = Config(train=TrainConfig(**defaults | options))

    class ListTrainStep(TrainStep):
        def __call__(self, batches):
            return super().__call__(iter(batches), 4 * len(batches))

    return ListTrainStep(model, model, runtime or Runtime(CPU), config, [1])


def create_batch(*masked_counts, vocab_size=50):
    """Return a batch with one sequence per entry of `masked_counts`, which is its number of masked tokens."""
    labels = torch.randint(5, vocab_size, (len(masked_counts), 3)).masked_fill(
        torch.arange(3) >= torch.tensor(masked_counts)[:, None], -100
    )
    positions = torch.tensor([[1, 4, 6]] * len(masked_counts))
    return {
        "input_ids": torch.randint(5, vocab_size, (len(masked_counts), 8)),
        "positions": positions,
        "labels": labels,
    }


def split_batch(batch):
    return [{name: tensor[i : i + 1] for name, tensor in batch.items()} for i in range(len(batch["labels"]))]


def test_loss_is_mean_over_all_masked_tokens():
    model = create_small_model()
    model.forward = lambda labels, loss: model.head.bias.sum() + loss[0]
    one_token = {"labels": torch.tensor([[7, -100, -100]]), "loss": torch.tensor([4.0])}
    three_tokens = {"labels": torch.tensor([[7, 7, 7]]), "loss": torch.tensor([2.0])}
    assert create_train_step(model)([one_token, three_tokens])["loss"] == 2.5


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("max_grad_norm", [0.05, None])
def test_gradient_accumulation_matches_full_batch_pytorch_step(name, fused, max_grad_norm):
    model = create_small_model()
    reference = copy.deepcopy(model)
    train_step = create_train_step(model, optimizer=name, fused=fused, max_grad_norm=max_grad_norm)
    optimizer = getattr(torch.optim, name)(reference.get_optim_groups(0.1), lr=1e-3, betas=(0.9, 0.98), eps=1e-4)
    for _ in range(3):
        batch = create_batch(1, 3, 0, 2)
        metrics = train_step(split_batch(batch))
        optimizer.zero_grad()
        loss = reference(**batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm or 1e9)
        optimizer.step()
        torch.testing.assert_close([metrics["loss"], metrics["grad_norm"]], [loss, norm])
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-6, rtol=0)


def test_step_without_masked_tokens_leaves_weights_unchanged():
    model = create_small_model()
    before = copy.deepcopy(model.state_dict())
    metrics = create_train_step(model, weight_decay=0)([create_batch(0, 0)])
    assert metrics["loss"] == metrics["grad_norm"] == metrics["skipped_steps"] == 0
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("optimizer", ["AdamW", "Muon"])
@pytest.mark.parametrize("fused", [True, False])
def test_fp16_overflow_skips_step_and_halves_loss_scale(fused, optimizer):
    model = create_small_model()
    before = copy.deepcopy(model.state_dict())
    train_step = create_train_step(model, Runtime(CPU, "fp16"), fused=fused, optimizer=optimizer)
    train_step.loss_scaler.scale.fill_(2.0**40)
    assert train_step([create_batch(3)])["skipped_steps"] == 1 and train_step.loss_scaler.scale == 2.0**39
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)

    train_step.loss_scaler.scale.fill_(256.0)
    batch = create_batch(3, 1)
    expected = create_train_step(copy.deepcopy(model))([batch])["grad_norm"]
    metrics = train_step([batch])
    assert metrics["skipped_steps"] == 1 and not model.head.bias.equal(before["head.bias"])
    torch.testing.assert_close(metrics["grad_norm"], expected, rtol=0.01, atol=0)


def test_loss_scale_doubles_after_growth_interval(monkeypatch):
    monkeypatch.setattr("rampbert.optim.loss_scaler.LOSS_SCALE_GROWTH_INTERVAL", 2)
    train_step = create_train_step(create_small_model(), Runtime(CPU, "fp16"))
    train_step.loss_scaler.scale.fill_(4.0)
    scales = [(train_step([create_batch(3)]), train_step.loss_scaler.scale.item())[1] for _ in range(4)]
    assert scales == [4, 8, 8, 16]


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
def test_eight_bit_optimizer_matches_fp32_and_keeps_embedding_state_in_fp32(name):
    pytest.importorskip("bitsandbytes")
    model = create_small_model(d_model=64, vocab_size=128)
    reference, initial_model = copy.deepcopy(model), copy.deepcopy(model)
    train_step = create_train_step(model, optimizer=name, eight_bit=True, weight_decay=1.0)
    reference_step = create_train_step(reference, optimizer=name, weight_decay=1.0)
    for _ in range(2):
        batch = create_batch(3, 3)
        train_step([batch]), reference_step([batch])
    assert train_step.optimizer.state[model.embeddings.tokens.weight]["state1"].dtype == torch.float32
    assert train_step.optimizer.state[model.head.dense.weight]["state1"].dtype == torch.uint8
    for actual, expected, initial in zip(
        model.parameters(), reference.parameters(), initial_model.parameters(), strict=True
    ):
        assert (actual - expected).norm() < 0.06 * (expected - initial).norm()


def test_compiled_accumulation_matches_eager():
    device = torch.device(DEVICE)
    model, batches = create_small_model(n_layers=1).to(device), split_batch(create_batch(1, 3, 2))
    eager = copy.deepcopy(model)
    eager_step = create_train_step(eager, Runtime(device))
    with parallelize_model(model, DistributedContext(), compiled=True) as compiled_model:
        train_step = create_train_step(compiled_model, Runtime(device))
        for _ in range(3):
            torch.testing.assert_close(train_step(batches), eager_step(batches))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_noise_scale_matches_analytic_value():
    """Per-sequence gradients are N(1, 3²) in 50 dimensions, so the noise scale is tr(Σ) / |G|² = 50 × 9 / 50."""
    model = create_small_model()
    model.forward = lambda labels, gradients: gradients.mean(0) @ model.head.bias
    train_step = create_train_step(model)
    train_step.forward_sizes = [4]
    for _ in range(300):
        batches = [{"labels": torch.ones(4, 3), "gradients": 1 + 3 * torch.randn(4, 50)} for _ in range(4)]
        metrics = train_step(batches)
    assert metrics["noise_scale"] == pytest.approx(9, rel=0.1)
    assert "noise_scale" not in train_step(batches[:1])
