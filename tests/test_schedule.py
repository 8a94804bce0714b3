from fractions import Fraction

import numpy as np
import pytest
import torch
from helpers import create_small_model, get_metric_values, write_shard
from hypothesis import given
from hypothesis import strategies as st

import rampbert
from rampbert import UserError, get_batch_size_schedule, get_optimizer_and_scheduler
from rampbert.config import TrainConfig
from rampbert.optim.lr_scheduler import compute_learning_rate
from rampbert.training.schedule import create_schedule
from rampbert.training.schedule.batch_sizes import compute_batch_sizes


def create_config(min_size, max_size, fraction, **overrides):
    """Return a config whose batch size grows from `min_size` to `max_size` over `fraction` of the sequences."""
    sizes = {"micro_batch_size": min_size, "max_batch_size": max_size, "batch_size_anneal_frac": fraction}
    return TrainConfig(seq_len=4, **sizes, **overrides)


def compute_size_array(config, sequence_count):
    return compute_batch_sizes(config, sequence_count).to_array()


def write_sparse_shard(sequence_count, name="a.bin"):
    with open(name, "wb") as file:
        file.truncate(sequence_count * 4 * 2)  # 4 tokens of 2 bytes
    return name


def compute_one_cycle_learning_rates(config, step_count):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer,
        config.max_lr,
        step_count,
        pct_start=config.pct_start,
        anneal_strategy={"cosine": "cos", "linear": "linear"}[config.anneal_strategy],
        div_factor=config.start_div_factor,
        final_div_factor=config.end_div_factor,
        cycle_momentum=False,
    )
    learning_rates = []
    for _ in range(step_count):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return learning_rates


def test_batch_sizes_match_golden_values():
    sizes = get_batch_size_schedule(create_config(4, 16, 0.5), [write_sparse_shard(200)])
    assert sizes.tolist() == [4, 4, 8, 8, 8, 12, 12, 12] + [16] * 8
    sizes = get_batch_size_schedule(create_config(32, 512, 0.8), write_sparse_shard(100_000))
    assert (len(sizes), sizes.sum()) == (333, 99_936)
    sizes = get_batch_size_schedule(create_config(256, 4096, 0.8), write_sparse_shard(78_023_355))
    assert (len(sizes), sizes.sum()) == (32_494, 78_020_096)
    assert get_batch_size_schedule(create_config(3, 6, 1.0), write_sparse_shard(50)).tolist() == [3] * 6 + [6] * 5


def test_batch_size_rounds_half_to_even():
    # The unrounded micro-batch counts are 1, 1.5, 2, 2.5, 3 and 3.5; a further step of 4 exceeds the budget.
    assert compute_size_array(create_config(2, 8, 1.0), 35).tolist() == [2, 4, 4, 4, 6, 8]


def test_sequence_count_is_per_file_then_capped_then_multiplied_by_epochs():
    files = [write_shard("a.bin", range(23)), write_shard("b.bin", range(23))]
    assert get_batch_size_schedule(create_config(1, 1, 0, epochs=3), files).sum() == 30
    assert get_batch_size_schedule(create_config(1, 1, 0, epochs=3, max_train_seqs=7), files).sum() == 21
    assert get_batch_size_schedule(create_config(1, 4, 0.5, anneal_batch_size=False), files).tolist() == [4, 4]


@given(st.integers(0, 5000), st.integers(1, 9), st.integers(1, 9), st.floats(0, 1))
def test_batch_sizes_match_reference_formula(sequence_count, micro_size, factor, fraction):
    max_size = micro_size * factor
    sizes = compute_size_array(create_config(micro_size, max_size, fraction), sequence_count)
    steps = int(sequence_count * Fraction(str(fraction)) / ((max_size + micro_size) // 2))
    expected = [micro_size * round(1 + Fraction(i * (factor - 1), max(1, steps - 1))) for i in range(steps)]
    while sum(expected) > sequence_count:
        expected.pop()
    assert sizes.tolist() == expected + [max_size] * ((sequence_count - sum(expected)) // max_size)
    assert sequence_count - max_size < sizes.sum() <= sequence_count
    assert (sizes % micro_size == 0).all() and (np.diff(sizes) >= 0).all() and (sizes <= max_size).all()


@pytest.mark.parametrize("fraction", [0.0, 0.3, 0.8, 1.0])
def test_batch_size_warmup_completes_within_step_or_token_budget(fraction):
    shard = write_sparse_shard(100_000)
    for steps in range(1, 120):
        sizes = get_batch_size_schedule(create_config(4, 32, fraction, max_steps=steps), shard)
        assert len(sizes) == steps and (steps < 20 or sizes[-1] == 32)
    by_tokens = get_batch_size_schedule(create_config(4, 32, fraction, max_tokens=4000, max_steps=999), shard)
    assert by_tokens.tolist() == compute_size_array(create_config(4, 32, fraction), 1000).tolist()
    unlimited_epochs = create_config(4, 32, fraction, epochs=None, max_steps=50)
    assert len(get_batch_size_schedule(unlimited_epochs, write_sparse_shard(10))) == 50


def test_insufficient_data_error_names_path_and_sizes():
    with pytest.raises(UserError, match="a.bin has 3 sequences of 4 tokens.*is 16"):
        get_batch_size_schedule(create_config(4, 16, 0.5), write_sparse_shard(3))


@pytest.mark.parametrize("strategy", ["cosine", "linear"])
@pytest.mark.parametrize("step_count, pct_start", [(100, 0.3), (37, 0.25), (5, 0.1), (20, 0.0), (1000, 0.5)])
def test_scheduler_matches_torch_one_cycle_lr(strategy, step_count, pct_start):
    config = TrainConfig(anneal_strategy=strategy, pct_start=pct_start, total_microbatches=step_count, b1=0.8)
    optimizer, scheduler = get_optimizer_and_scheduler(create_small_model(), config)
    learning_rates = []
    for _ in range(step_count + 3):
        learning_rates.append(optimizer.param_groups[1]["lr"])
        scheduler.step()
    np.testing.assert_allclose(
        learning_rates[:step_count], compute_one_cycle_learning_rates(config, step_count), rtol=1e-9
    )
    assert learning_rates[step_count:] == [learning_rates[step_count - 1]] * 3 and min(learning_rates) > 0
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.98)


@pytest.mark.parametrize("strategy", ["cosine", "linear", "constant"])
@pytest.mark.parametrize("step_count, pct_start", [(10, 0.1), (100, 0.01), (2, 0.5), (1, 0.3), (1, 1.0), (7, 1.0)])
def test_learning_rate_is_valid_for_degenerate_phase_lengths(strategy, step_count, pct_start):
    learning_rates = compute_learning_rate(
        TrainConfig(anneal_strategy=strategy, pct_start=pct_start), np.arange(step_count), step_count
    )
    assert learning_rates.min() > 0 and learning_rates.max() == pytest.approx(1e-3)


def test_learning_rate_peaks_at_pct_start_of_sequences_and_ends_at_minimum():
    schedule = create_schedule(create_config(4, 64, 0.8, pct_start=0.3), write_sparse_shard(50_000))
    steps = list(iter(lambda: schedule.advance(0.0), None))
    assert max(steps, key=lambda step: step.lr).budget_fraction == pytest.approx(0.3, abs=0.002)
    assert steps[-1].lr == pytest.approx(1e-3 / 25 / 1e4) and steps[-1].is_last


def test_constant_strategy_keeps_max_lr_after_warmup():
    learning_rates = compute_learning_rate(TrainConfig(anneal_strategy="constant", pct_start=0.3), np.arange(10), 10)
    np.testing.assert_allclose(learning_rates, [4e-5, 5.2e-4] + [1e-3] * 8)


def test_warmup_stable_decay_learning_rates():
    config = TrainConfig(max_lr=1, pct_start=0.3, pct_hold=0.3, start_div_factor=2, end_div_factor=2.5)
    assert compute_learning_rate(config, range(10), 10) == pytest.approx([0.5, 0.75, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2])


@pytest.mark.parametrize("use_time_budget", [False, True])
def test_dataloader_follows_mask_probability_schedule(make_tiny_config, prepared_directory, tokenizer, use_time_budget):
    options = {"train__mask_prob": 0.5, "train__final_mask_prob": 0.1, "train__micro_batch_size": 16}
    config = make_tiny_config(
        train__max_steps=None, train__max_tokens=16 * 1600, train__train_workers=1, **options
    ).train
    budget_fraction = torch.tensor(0.0).share_memory_() if use_time_budget else None
    masked_fractions = []
    loader = rampbert.get_dataloader(prepared_directory, tokenizer, config, shared_budget_fraction=budget_fraction)
    for number, batch in enumerate(loader, start=1):
        if use_time_budget:
            budget_fraction.fill_(number / 100)
        masked_fractions.append((batch["labels"] >= 0).sum() / (batch["input_ids"] >= 4).sum())
    assert np.reshape(masked_fractions, (4, 25)).mean(1) == pytest.approx([0.45, 0.35, 0.25, 0.15], abs=0.02)


@pytest.mark.parametrize(
    "schedule", [[[0, 4], [0.495, 4], [0.5, 10 + 2]], lambda fraction: 4 if fraction < 0.5 else 12]
)
def test_custom_batch_schedule_is_followed_and_saved(make_tiny_config, schedule):
    config = make_tiny_config(train__batch_schedule=schedule, train__max_steps=None, train__max_tokens=16 * 40)
    run = rampbert.train(config)
    assert get_metric_values(run.metrics, "batch_size") == [4, 4, 4, 4, 4, 12, 8]
    assert rampbert.load_config(run.dir / "config.yaml").train.batch_schedule == config.train.batch_schedule


@given(st.lists(st.tuples(st.floats(0, 1), st.integers(1, 500)), min_size=1, max_size=4), st.integers(0, 20_000))
def test_any_batch_schedule_consumes_entire_budget(points, budget):
    config = TrainConfig(micro_batch_size=8, batch_schedule=sorted(points))
    sizes = compute_batch_sizes(config, budget).to_array()
    assert sizes.sum() == budget // 8 * 8 and not (sizes % 8).any()
    assert ((sizes >= 8) & (sizes <= config.max_batch_size)).all()


@pytest.mark.parametrize("points", ["[32, 64]", "[[0.5, 32], [0.2, 64]]", "[[0, 32], [80, 64]]", "[[0, 0]]"])
def test_invalid_batch_schedule_error_names_config_key(points):
    with pytest.raises(UserError, match="train.batch_schedule"):
        rampbert.load_config(None, rampbert.config.parse_overrides([f"--train.batch_schedule={points}"]))
