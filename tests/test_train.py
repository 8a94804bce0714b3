import copy
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    ANIMAL_HABITATS,
    ROOT,
    get_metric_values,
    read_metrics,
    run_cli_expecting_error,
    run_cli_json,
    write_config_file,
)
from test_schedule import compute_one_cycle_learning_rates

import rampbert
from rampbert.cli import main


@pytest.fixture(scope="module")
def trained_run(make_tiny_config, tmp_path_factory):
    model = {"local_window": 12, "layer_pattern": "LG", "local_rope_theta": 100, "init_std": 0.1}
    train = {"max_steps": 500, "epochs": None, "micro_batch_size": 32, "max_batch_size": 96, "mask_prob": 0.25}
    run = {"dir": tmp_path_factory.mktemp("trained") / "run", "val_interval": 200}
    return rampbert.train(
        rampbert.load_config(make_tiny_config(train__max_lr=1e-2), {"model": model, "train": train, "run": run})
    )


def test_metrics_file_has_expected_records(trained_run):
    records = read_metrics(trained_run.dir)
    assert records == trained_run.metrics
    assert [record["step"] for record in records if "loss" in record] == list(range(1, 501))
    assert [record["step"] for record in records if "val_loss" in record] == [200, 400, 500]
    assert {"sequences", "tokens", "batch_size", "lr", "loss", "grad_norm", "tokens_per_s", "elapsed_s"} < set(
        records[0]
    )
    assert get_metric_values(records, "batch_size")[::499] == [32, 96]
    assert get_metric_values(records, "tokens")[-1] == 16 * sum(get_metric_values(records, "batch_size"))


def test_logged_learning_rates_match_one_cycle_lr(trained_run):
    config = rampbert.load_config(trained_run.dir / "config.yaml").train
    learning_rates = compute_one_cycle_learning_rates(config, config.total_microbatches)
    expected = [
        learning_rates[sequences // 32 - 1] for sequences in get_metric_values(trained_run.metrics, "sequences")
    ]
    assert get_metric_values(trained_run.metrics, "lr") == pytest.approx(expected, rel=1e-9)


def test_fill_mask_matches_hf_pipeline(trained_run, capsys):
    pipeline = transformers.pipeline("fill-mask", model=str(trained_run.dir / "final"), device="cpu")
    for animal, home in ANIMAL_HABITATS.items():
        text = f"the old {animal} sleeps in the [MASK], 12."
        hf_prediction, prediction = pipeline(text)[0], run_cli_json(capsys, "fill", trained_run.dir, text)["guesses"][0]
        assert hf_prediction["token_str"] == prediction["token"] == home
        assert prediction["probability"] == pytest.approx(hf_prediction["score"], abs=1e-4)


def test_eval_reproduces_validation_loss_before_and_after_export(trained_run, prepared_directory, capsys):
    metrics = run_cli_json(capsys, "eval", trained_run.dir, "--data", prepared_directory, "--device=cpu")
    assert metrics["val_loss"] == pytest.approx(get_metric_values(trained_run.metrics, "val_loss")[-1], abs=1e-5)
    assert main(["export", str(trained_run.dir), "--out", "copy"]) == 0
    options = ["--seq-len=16", "--max-seqs=32", "--precision=fp32", "--device=cpu"]
    assert run_cli_json(capsys, "eval", "copy", "--data", prepared_directory / "val", *options) == metrics
    assert "already exists" in run_cli_expecting_error(capsys, "export", trained_run.dir, "--out", "copy")
    assert "no [MASK]" in run_cli_expecting_error(capsys, "fill", "copy", "no mask token")


def test_manual_loop_from_top_level_modules_matches_trainer_losses(make_tiny_config, prepared_directory):
    from data import load_tokenizer
    from model import BERT, BERTConfig
    from utils import get_batch_size_schedule, get_dataloader, get_optimizer_and_scheduler

    config = make_tiny_config(train__mask_prob=0.5, train__seed=3)
    train, tokenizer = copy.copy(config.train), load_tokenizer(prepared_directory)
    schedule = get_batch_size_schedule(train, prepared_directory)
    train.total_microbatches = schedule.sum() // train.micro_batch_size
    torch.manual_seed(3)
    model = BERT(
        BERTConfig(vocab_size=tokenizer.get_vocab_size(), n_layers=2, d_model=32, n_heads=2, ffn_hidden_size=48)
    )
    optimizer, scheduler = get_optimizer_and_scheduler(model, train)
    loader, losses = iter(get_dataloader(prepared_directory, tokenizer, train)), []
    for size in schedule:
        batches = list(islice(loader, size // train.micro_batch_size))
        for _ in batches[1:]:
            scheduler.step()
        loss = model(**{name: torch.cat([batch[name] for batch in batches]) for name in batches[0]})
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.max_grad_norm)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
        losses.append(loss.item())
    assert get_metric_values(rampbert.train(config).metrics) == pytest.approx(losses, rel=1e-5)


def test_repeated_runs_have_identical_losses_and_separate_directories(make_tiny_config):
    config = make_tiny_config(model__dropout=0.1)
    first, second = rampbert.train(config), rampbert.train(config)
    assert first.dir != second.dir and config == make_tiny_config(model__dropout=0.1)
    assert get_metric_values(first.metrics) == get_metric_values(second.metrics)
    with_validation = rampbert.train(make_tiny_config(model__dropout=0.1, run__val_interval=2))
    assert get_metric_values(with_validation.metrics) == get_metric_values(first.metrics)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_losses_are_close_to_fp32(make_tiny_config, precision):
    fp32_losses, half_losses = (
        get_metric_values(rampbert.train(make_tiny_config(run__precision=name)).metrics) for name in ("fp32", precision)
    )
    assert half_losses == pytest.approx(fp32_losses, abs=0.02) and half_losses != fp32_losses


def test_batch_size_warmup_does_not_recompile(make_tiny_config):
    graph_counts = []
    counters = torch._dynamo.utils.counters  # no public API counts graphs and graph breaks
    torch.compiler.reset()
    counters.clear()

    def record_graph_count(run, record):
        graph_counts.append(counters["stats"]["unique_graphs"])

    run = rampbert.train(make_tiny_config(run__compile=True, run__val_interval=2), callbacks=[record_graph_count])
    assert len(set(get_metric_values(run.metrics, "batch_size"))) == 4
    assert set(graph_counts) == {3 * 2} and not counters["graph_break"]  # two blocks and the head, at sizes 16 and 4
    eager_run = rampbert.train(make_tiny_config())
    assert get_metric_values(run.metrics) == pytest.approx(get_metric_values(eager_run.metrics), rel=1e-4)
    assert not any("forward" in vars(module) for module in run.model.modules())


def test_missing_compiler_logs_warning_and_falls_back_to_eager(make_tiny_config, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert len(get_metric_values(rampbert.train(make_tiny_config(run__compile=True)).metrics)) == 8
    assert "no C++ compiler" in capsys.readouterr().err


def test_train_script_trains_model_from_raw_text(text_file):
    overrides = [f"--data.sources={text_file}", "--train.max_steps=2", "--run.compile=False", "--run.dir=run"]
    subprocess.run([sys.executable, ROOT / "train.py", ROOT / "configs/base.yaml", *overrides], check=True)
    assert rampbert.load_model("run").config.n_layers == 2


def test_plan_matches_run_and_creates_no_directory(make_tiny_config, capsys):
    plan = run_cli_json(capsys, "plan", write_config_file(make_tiny_config()))
    assert not Path("runs").exists()
    run = rampbert.train(make_tiny_config())
    assert plan["parameters"] == sum(p.numel() for p in run.model.parameters())
    assert all(step.items() <= record.items() for step, record in zip(plan["schedule"], run.metrics[:-2], strict=True))


def test_bert_base_has_110_million_parameters():
    from dataclasses import asdict

    config = rampbert.load_config(ROOT / "configs/bert-base.yaml")
    with torch.device("meta"):
        model = rampbert.BERT(rampbert.BERTConfig(**asdict(config.model), vocab_size=config.data.vocab_size))
    assert 109e6 < sum(p.numel() for p in model.parameters()) < 111e6


@pytest.mark.parametrize(
    "override, message",
    [
        ("--train.max_lrr=1", "did you mean train.max_lr?"),
        ("--data.sources=missing.txt", "missing.txt: no such file"),
        ("--data.val_path=missing.bin", "missing.bin: no such file"),
        ("--train.max_batch_size=18", "must be a multiple"),
        ("--train.max_train_seqs=3", "too little data"),
        ("--run.device=tpu", "this machine has only cpu"),
        ("--run.dir=.", "config.yaml already exists"),
        ("stray", "an override looks like"),
    ],
)
def test_invalid_input_prints_one_line_and_exits_with_status_2(make_tiny_config, capsys, override, message):
    assert message in run_cli_expecting_error(capsys, "train", write_config_file(make_tiny_config()), override)
    assert not Path("runs").exists()


def test_cli_import_does_not_import_torch():
    code = "import sys, rampbert.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0
