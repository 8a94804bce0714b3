import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    CHILD_ENV,
    ROOT,
    assert_same_run,
    get_metric_values,
    read_metrics,
    run_cli_expecting_error,
    run_cli_json,
    train_until,
    write_config_file,
)

import rampbert
from rampbert.cli import main
from rampbert.metrics.plotting import plot_seed_bands
from rampbert.studies import pool
from rampbert.studies.results import aggregate_seeds, select_best_cells
from rampbert.studies.study_file import read_study
from rampbert.studies.tables import format_csv, format_latex, format_markdown
from rampbert.studies.trials import create_trials
from rampbert.utils.filesystem import acquire_file_lock


@pytest.fixture
def write_study(make_tiny_config):
    """A function that writes study.yaml, on the tiny config with the given overrides."""

    def write(text, **overrides):
        write_config_file(make_tiny_config(**overrides), "tiny.yaml")
        Path("study.yaml").write_text(f"config: tiny.yaml\n{text}\n", encoding="utf-8")
        return Path("study.yaml")

    return write


@pytest.fixture
def submissions(monkeypatch):
    """The variant, multiplier and seed of each trial that is given to a worker, and the worker's process id."""
    submit, calls = pool.Worker.submit, []

    def record_and_submit(worker, trial):
        calls.append((trial.variant, trial.lr_multiplier, trial.config.train.seed, worker.process.pid))
        submit(worker, trial)

    monkeypatch.setattr(pool.Worker, "submit", record_and_submit)
    return calls


def read_results():
    with open("out/results.csv", encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def wait_until(predicate):
    deadline = time.monotonic() + 300  # only so that a bug does not hang the suite
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def list_worker_pids():
    """The live workers whose working directory is this test's."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if b"rampbert.studies.worker" in (process / "cmdline").read_bytes() and Path().samefile(process / "cwd"):
                pids.append(int(process.name))
        except OSError:  # it has exited
            continue
    return pids


def list_run_directories(path, **overrides):
    return [trial.config.run.dir for trial in create_trials(read_study(path, overrides), Path("runs"))]


def create_rows(losses):
    """Result rows from {(variant, multiplier): each seed's loss or status}."""
    return [
        {"variant": variant, "lr_multiplier": multiplier, "max_lr": multiplier / 100, "steps": 1200, "tokens": 9}
        | {"seconds": 1.0, "status": value if isinstance(value, str) else "finished", "val_loss": value}
        for (variant, multiplier), values in losses.items()
        for value in values
    ]


def test_study_equals_direct_runs_and_is_reused(write_study, make_tiny_config, submissions, capsys):
    text = "rates: [0.5, 1e5]\nseeds: [3, 4]\nvariants:\n  ../a $b$:\n  Muon: {train: {optimizer: Muon, max_lr: 1e-2}}"
    arguments = ["study", write_study(text), "--out=out", "--run.val_interval=4"]
    report, rows = run_cli_json(capsys, *arguments), read_results()
    assert (report["finished"], report["diverged"], report["failed"]) == (4, 4, 0) and "warning" not in report
    assert [row["status"] for row in rows] == ["finished", "finished", "diverged", "diverged"] * 2
    assert [variant for variant, *_ in submissions] == ["../a $b$", "Muon"] * 4
    assert len({pid for *_, pid in submissions}) == 1 and not list_worker_pids()
    assert {Path(row["run_directory"]).parent for row in rows} == {Path("out/runs")}

    losses = []
    for row, seed in zip(rows[4:6], (3, 4), strict=True):
        config = make_tiny_config(train__optimizer="Muon", train__max_lr=5e-3, train__seed=seed, run__val_interval=4)
        run = rampbert.train(config)
        assert_same_run(row["run_directory"], run.dir)
        losses.append(run.metrics["val_loss"][-1])
        expected = [5e-3, seed, losses[-1], 8, run.metrics["tokens"][-1]]
        assert [float(row[name]) for name in ("max_lr", "seed", "val_loss", "steps", "tokens")] == expected
        assert Path(row["run_directory"], "train.log").read_text().count("the model is in") == 1
    assert report["best"][1]["val_loss"] == pytest.approx(np.mean(losses)) and report["best"][1]["edge"] == "lowest"
    expected_line = f"| Muon | **{np.mean(losses):.3f} ± {np.std(losses, ddof=1):.3f}**† | diverged | 0.005 | 8 |"
    assert expected_line in Path("out/study-table.md").read_text(encoding="utf-8").splitlines()
    for x_axis in ("tokens", "steps", "time"):
        assert Path(f"out/study-{x_axis}.png").read_bytes().startswith(b"\x89PNG")

    assert run_cli_json(capsys, *arguments) == report and len(submissions) == 8
    assert rampbert.compare(rows[2]["run_directory"])["runs"]["status"] == ["diverged"]


def test_failed_runs_are_recorded_and_retried(write_study, submissions, monkeypatch, capsys):
    path = write_study("variants: {killed: {}, raises: {}, longer: {train.seq_len: 24}}")
    submit = pool.Worker.submit

    def submit_and_fail(worker, trial):
        if trial.variant == "raises":
            trial.layout.metrics_path.write_text("not of a run")
        submit(worker, trial)
        if trial.variant == "killed":
            worker.process.kill()

    with monkeypatch.context() as patches:
        patches.setattr(pool.Worker, "submit", submit_and_fail)
        assert main(["study", str(path), "--out=out", "--jobs=2", "--json"]) == 1
    report, (killed, raised, longer) = json.loads(capsys.readouterr().out), read_results()
    assert report["failed"] == 2 and [cell["variant"] for cell in report["best"]] == ["longer"]
    assert (killed["status"], raised["status"], longer["status"]) == ("failed", "failed", "finished")
    assert "signal 9" in killed["error"] and "metrics.jsonl already exists" in raised["error"]
    assert len({pid for *_, pid in submissions}) == 3

    Path(raised["run_directory"], "metrics.jsonl").unlink()
    report = rampbert.study(path, "out")
    assert report["finished"] == 3 and [variant for variant, *_ in submissions[3:]] == ["killed", "raises"]
    assert report["warning"].endswith("differ in train.seq_len: (killed, raises); (longer)")
    assert "not comparable" in Path("out/study-table.tex").read_text(encoding="utf-8")


def test_study_continues_after_sigkill_and_ctrl_c(write_study, make_tiny_config, submissions):
    options = {"train__max_batch_size": 4, "run__save_interval": 10, "run__keep_checkpoints": 100}
    path = write_study("variants: {short: {}, long: {train.max_steps: 200}}", **options)
    long_directory = Path("out", list_run_directories(path)[1])
    Path("script.py").write_text("import rampbert\nprint('started', flush=True)\nrampbert.study('study.yaml', 'out')")
    with subprocess.Popen(
        [sys.executable, "script.py"], env=os.environ | {"PYTHONPATH": str(ROOT)}, stdout=subprocess.PIPE
    ) as process:
        try:
            wait_until(lambda: process.poll() is not None or any(long_directory.glob("checkpoints/step-*")))
            assert len(list_worker_pids()) == 1
        finally:
            process.kill()
        assert process.stdout.read() == b"started\n"
    wait_until(lambda: not list_worker_pids())
    assert [row["status"] for row in read_results()] == ["finished", "unfinished"]
    assert not (long_directory / "final").exists()

    def interrupt_resumed_run():
        wait_until(lambda: "resuming from" in (long_directory / "train.log").read_text())
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt_resumed_run, daemon=True).start()
    assert main(["study", str(path), "--out=out"]) == 130
    assert "stopped after step" in (long_directory / "train.log").read_text() and not list_worker_pids()

    assert rampbert.study(path, "out")["finished"] == 2
    assert [variant for variant, *_ in submissions] == ["long", "long"]
    assert (long_directory / "train.log").read_text().count("resuming from") == 2
    assert_same_run(long_directory, rampbert.train(make_tiny_config(train__max_steps=200, **options)).dir)


def test_run_directories_change_only_with_their_inputs(write_study, prepared_directory, make_tiny_config):
    shutil.copytree(prepared_directory, "data")
    path = write_study("variants: {a/b: {}, a b: {}}", data__train_path="data")
    first, second = list_run_directories(path)
    assert first != second and first.startswith("runs/a-b-x1-seed0-")
    text = "rates: [2, 1.0]\nseeds: [1, 0]\nvariants: {new: {}, a/b: {}, a b: {train.b1: 0.8}}"
    assert set(list_run_directories(write_study(text, data__train_path="data"))) & {first, second} == {first}

    shard = next(Path("data/train").glob("*.bin"))
    np.fromfile(shard, "<u2")[::-1].tofile(shard)
    assert first not in list_run_directories(path)

    path, directories = write_study("variants: {a: {model.init_from: parent}}"), []
    for seed in (0, 1):
        shutil.rmtree("parent", ignore_errors=True)
        rampbert.train(make_tiny_config(run__dir="parent", train__seed=seed, train__max_steps=2))
        directories += list_run_directories(path)
    assert directories[0] != directories[1]


def test_layers_apply_in_order_and_config_is_relative_to_study_file():
    Path("studies").mkdir()
    Path("studies/mine.yaml").write_text("extends: base\nrun: {dir: elsewhere}")
    text = """config: mine.yaml
common: {model.n_heads: 5, train: {b1: 0.1, b2: 0.1, eps: 0.1}, data.sources: common.txt}
rates: [1e-1, 2]
variants:
  no:
    model.d_model: 40
    train.eps: 3e-1
    train.max_tokens:
    data.sources: variant.txt
"""
    Path("studies/study.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    study = read_study(Path("studies/study.yaml"), {"train.b2": 0.2, "train.eps": 0.2, "data.train_path": "shards"})
    config = study.variants["no"]
    assert (config.train.b1, config.train.b2, config.train.eps, config.train.max_tokens) == (0.1, 0.2, 0.3, None)
    assert (config.data.sources, config.data.train_path, config.run.dir) == (["variant.txt"], None, None)
    assert study.grid.rates == [0.1, 2]


@pytest.mark.parametrize("path", sorted((ROOT / "benchmarks/studies").glob("*.yaml")), ids=lambda path: path.stem)
def test_benchmark_study_file_is_valid(path):
    assert read_study(path).variants


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("seed: [1]\nvariants: {a: {}}", "unknown key seed"),
        ("variants: [a]", "`variants` must map"),
        ("variants: {a: {}, a: {}}", "line 2: a is defined twice"),
        ('variants: {"a\\nb": {}}', "control character"),
        ("variants: {a: fast}", "variant a: its overrides must be a mapping"),
        ("variants: {a: {}, b: {train.max_l: 1}}", "variant b: unknown key train.max_l"),
        ("variants: {a: {}, b: {model.n_heads: 5}}", "variant b: model.d_model"),
        ("variants: {a: {}, b: {data.train_path: missing}}", "variant b: "),
        ("variants: {a: {data.sources: builtin:docstrings, run.dir: x}}", "run.dir cannot be overridden"),
        ("seeds: [0, 1]\nvariants: {a: {train.seed: 2}}", "`seeds` would replace it"),
        ("rates: [1, 1.0]\nvariants: {a: {}}", "rates lists 1.0 twice"),
        ("rates: [0]\nvariants: {a: {}}", "rates must be above 0"),
        ("seeds: [1, 01]\nvariants: {a: {}}", "seeds lists 1 twice"),
        ("seeds: [0.5]\nvariants: {a: {}}", "seeds must be an integer"),
        (f"rates: {[*range(1, 102)]}\nseeds: {[*range(100)]}\nvariants: {{a: {{}}}}", "10,100 runs"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_study_is_rejected_before_any_run(write_study, capsys, text, expected):
    assert expected in run_cli_expecting_error(capsys, "study", write_study(text), "--out=out")
    assert not Path("out").exists()


def test_invalid_arguments_are_rejected(write_study, prepared_directory, capsys):
    arguments = ["study", write_study("variants: {a: {}}"), "--out=out"]
    assert "jobs must be" in run_cli_expecting_error(capsys, *arguments, "--jobs=0")
    assert "cannot read the study" in run_cli_expecting_error(capsys, "study", "missing.yaml", "--out=out")
    assert "cannot create" in run_cli_expecting_error(capsys, *arguments, "--out=tiny.yaml")
    shutil.copy(next(prepared_directory.glob("train/*.bin")), "shard.bin")
    data = ["--data.train_path=shard.bin", f"--data.tokenizer={prepared_directory}"]
    assert "no validation data" in run_cli_expecting_error(capsys, *arguments, *data)
    with acquire_file_lock(Path("out/.study.lock"), ""):
        assert "another live study is using out" in run_cli_expecting_error(capsys, *arguments)


def test_workers_take_gpus_in_turn(write_study, monkeypatch):
    (trial,) = create_trials(read_study(write_study("variants: {a: {}}")), Path("runs"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert pool.assign_device(trial, 1).config.run.device == "cpu"
    trial.config.run.device = "auto"
    assert [pool.assign_device(trial, index).config.run.device for index in range(3)] == ["cuda:0", "cuda:1", "cuda:0"]


def test_best_cell_needs_every_seed_and_is_flagged_at_grid_edge():
    losses = {("a", 1): [0.1, "failed"], ("a", 2): [2.0, 4.0], ("a", 4): [0.1, "diverged"]}
    losses |= {("b", 1): [3.0, 3.0], ("b", 2): [2.0, 2.0], ("b", 4): [1.0, 1.0]}
    losses |= {("c", multiplier): ["diverged"] for multiplier in (1, 2, 4)}
    assert format_markdown(aggregate_seeds(create_rows(losses)), None).splitlines()[:5] == [
        "| Variant | ×1 | ×2 | ×4 | Best learning rate | Steps |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
        "| a | failed | **3.000 ± 1.414** | diverged | 0.02 | 1,200 |",
        "| b | 3.000 ± 0.000 | 2.000 ± 0.000 | **1.000 ± 0.000**† | 0.04 | 1,200 |",
        "| c | diverged | diverged | diverged |  |  |",
    ]
    assert select_best_cells(aggregate_seeds(create_rows({("a", 1): [1.0]})))["a"]["edge"] is None


def test_variant_names_stay_text_in_tables():
    rows = create_rows({(r"[a]_b | 5% & $\x$ <i>", 1): [1.0], ('=SUM(1,"2")', 1): [-1.0]})
    cells = aggregate_seeds(rows)
    assert r"| \[a\]\_b \| 5% \& \$\\x\$ \<i\> | **1.000** |" in format_markdown(cells, None)
    expected = r"{[}a]\_b \textbar{} 5\% \& \$\textbackslash{}x\$ \textless{}i\textgreater{} & \textbf{1.000} & 0.01 &"
    assert expected in format_latex(cells, None)
    _, formula_row = csv.DictReader(format_csv(rows).splitlines())
    assert (formula_row["variant"], formula_row["val_loss"]) == ('\'=SUM(1,"2")', "-1.0")


def test_plot_has_mean_and_range_of_seeds():
    def create_records(seconds_per_step, losses):
        train_records = [{"step": step, "lr": 1, "elapsed_s": step * seconds_per_step} for step in (1, 10)]
        return train_records + [{"step": step, "val_loss": loss} for step, loss in losses.items()]

    seeds = [create_records(1, {4: 5.0, 10: 1.0}), create_records(2, {4: 3.0, 10: 2.0})]
    curves = {"_$\\bad$": seeds, "unequal counts": [seeds[0], create_records(1, {10: 2.0})]}
    (panel,) = plot_seed_bands(curves, "time", "plot.png").axes
    assert panel.lines[0].get_xydata().tolist() == [[6, 4], [15, 1.5]]
    assert set(map(tuple, panel.collections[0].get_paths()[0].vertices)) == {(6, 3), (6, 5), (15, 1), (15, 2)}
    assert panel.lines[1].get_xydata()[-1].tolist() == [10, 1.5]
    assert [text.get_text() for text in panel.get_legend().get_texts()] == list(curves)


def test_compare_shows_differing_keys_and_final_metrics(make_tiny_config, capsys):
    first = rampbert.train(make_tiny_config(run__dir="first"))
    rampbert.train(make_tiny_config(run__dir="second", train__max_steps=6))
    train_until(make_tiny_config(run__dir="stopped", train__seed=1), 2)
    report = run_cli_json(capsys, "compare", "first", "second", "stopped")
    expected = {"run": "first", "train.max_steps": 8, "train.seed": 0, "status": "finished", "steps": 8}
    fields = {"val_loss": "val_loss", "val_accuracy": "val_accuracy", "tokens": "tokens", "seconds": "elapsed_s"}
    assert report["runs"][0] == expected | {name: first.metrics[field][-1] for name, field in fields.items()}
    assert (report["runs"][2]["status"], report["runs"][2]["val_loss"]) == ("unfinished", None)
    assert "warning" not in report
    assert "missing is not a run directory" in run_cli_expecting_error(capsys, "compare", "first", "missing")

    old_run = ROOT / "tests/fixtures/format1/adamw"
    code = f"import rampbert, sys; print(rampbert.compare(['first', {str(old_run)!r}])['runs']['model.d_model'])"
    code += "; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=CHILD_ENV, text=True) == "[32, 16]\nFalse\n"


def test_compare_gives_loss_of_exported_model_after_early_stop(make_tiny_config):
    options = {"train__max_lr": 0.3, "train__max_steps": 40, "train__early_stop_patience": 1, "run__val_interval": 1}
    run = rampbert.train(make_tiny_config(**options))
    (loss,) = rampbert.compare([run])["runs"]["val_loss"]
    assert loss == pytest.approx(rampbert.evaluate(run.dir)["val_loss"], rel=1e-5)
    assert loss < get_metric_values(read_metrics(run.dir), "val_loss")[-1]
