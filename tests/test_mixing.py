import numpy as np
import pytest
from helpers import run_cli_json, write_config_file, write_shard
from hypothesis import given
from hypothesis import strategies as st
from test_dataloader import concatenate_batches, restore_masked_tokens

import rampbert
from rampbert.config import parse_overrides
from rampbert.data.mixing import count_samples_per_dataset


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=5), st.integers(0, 10**10))
def test_each_position_has_one_dataset_and_counts_follow_the_weights(weights, start):
    positions = start + np.arange(200)
    counts = np.array(count_samples_per_dataset(positions, weights))
    assert set(np.diff(counts).ravel()) <= {0, 1} and (np.diff(counts).sum(0) == 1).all()
    assert abs(counts - np.outer(weights, positions) / sum(weights)).max() <= len(weights) / 2 + 1e-3


@pytest.fixture
def mixture_config(make_tiny_config, prepared_directory):
    mix = {}
    for name, ids, weight in [("small", range(10, 20), 3), ("large", range(50, 140), 1)]:
        shard = write_shard(f"{name}.bin", np.repeat(ids, 16))
        mix[name] = {
            "train_path": shard,
            "val_path": write_shard(f"{name}-val.bin", np.repeat(ids, 16)),
            "weight": weight,
        }
    return make_tiny_config(
        data__mix=mix, data__tokenizer=prepared_directory, train__max_steps=None, train__max_batch_size=4
    )


def test_small_dataset_repeats_in_full_epochs_and_plan_reports_it(mixture_config, tokenizer, capsys):
    batch = concatenate_batches(rampbert.get_dataloader(mixture_config.data.mix, tokenizer, mixture_config.train))
    token_ids = restore_masked_tokens(batch)[:, 1].tolist()
    small, large = (
        [token_id for token_id in token_ids if token_id < 20],
        [token_id for token_id in token_ids if token_id >= 50],
    )
    assert (len(small), len(set(large))) == (75, 25)
    assert all(sorted(small[start : start + 10]) == list(range(10, 20)) for start in range(0, 70, 10))
    report = run_cli_json(capsys, "plan", write_config_file(mixture_config))
    assert report["datasets"]["small"] == {"rows": 10, "drawn": 75, "repeats": 7.5}


def test_each_dataset_has_its_own_validation_loss(mixture_config):
    last_record = rampbert.train(mixture_config).metrics[-1]
    assert last_record["val_loss/small"] < last_record["val_loss/large"]
    assert last_record["val_loss"] == pytest.approx(
        0.75 * last_record["val_loss/small"] + 0.25 * last_record["val_loss/large"]
    )


def test_one_weight_can_be_overridden(mixture_config):
    mix = rampbert.load_config(
        write_config_file(mixture_config), parse_overrides(["--data.mix.small.weight=0.5"])
    ).data.mix
    assert (mix["small"].weight, mix["small"].train_path, mix["large"].weight) == (0.5, ["small.bin"], 1)
    for override, message in [
        ("small.wieght", "data.mix.small must be a mapping with the keys"),
        ("x.weight", "named x"),
    ]:
        with pytest.raises(rampbert.UserError, match=message):
            rampbert.load_config(mixture_config, {f"data.mix.{override}": 2})
