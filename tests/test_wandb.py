import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import CHILD_ENV, ROOT

import rampbert

wandb = pytest.importorskip("wandb")


@pytest.fixture(autouse=True)
def reset_wandb_client():
    wandb.teardown()  # as a sweep agent does between trials: the client reads its environment once
    yield
    wandb.teardown()


def read_wandb_runs(directory):
    """Parse the offline logs of the real W&B client: one dict for each start of the run."""
    runs = []
    for path in sorted(Path(directory).glob("wandb/offline-run-*")):
        text = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", path], text=True)
        run = {"config": {}, "history": []}
        for record in map(json.loads, text.splitlines()):
            run["id"] = record.get("run", {}).get("run_id") or run.get("id")
            run["exit_code"] = record.get("exit", {}).get("exit_code", run.get("exit_code", 0))
            run["config"] |= record.get("run", record).get("config", {}).get("update", {})
            run["history"] += [record["history"]["item"]] if "history" in record else []
        runs.append(run)
    return runs


def create_trial_environment(name, values):
    Path(f"{name}.yaml").write_text(yaml.safe_dump({"wandb_version": 1} | {k: {"value": v} for k, v in values.items()}))
    return {
        "WANDB_SWEEP_ID": "abc",
        "WANDB_RUN_ID": name,
        "WANDB_SWEEP_PARAM_PATH": str(Path(f"{name}.yaml").resolve()),
    }


def test_resume_reuses_wandb_run_and_logs_every_step(make_tiny_config):
    config = make_tiny_config(run__use_wandb=True, run__dir="run", run__save_interval=2)
    with pytest.raises(ZeroDivisionError):
        rampbert.train(config, callbacks=[lambda run, record: 1 / (record["step"] - 4)])
    Path("run/wandb").rename("wandb")
    run = rampbert.train(config)
    (first,), (second,) = read_wandb_runs("."), read_wandb_runs("run")
    assert first["id"] == second["id"] and first["id"]
    assert [record["step"] for record in run.metrics if "loss" in record] == list(range(1, 9))
    assert [record["loss"] for record in second["history"] if "loss" in record] == run.metrics["loss"][2:]
    assert all(record["tokens"] for record in second["history"])
    assert second["config"]["train.total_microbatches"] == run.config.train.total_microbatches > 0


def test_each_sweep_trial_gets_its_parameters_and_directory(make_tiny_config, monkeypatch):
    for name, learning_rate in [("one", 1e-5), ("two", 2e-3), ("three", 100.0)]:
        wandb.teardown()
        for variable, value in create_trial_environment(name, {"train.max_lr": learning_rate, "user.gain": 1}).items():
            monkeypatch.setenv(variable, value)
        if learning_rate < 1:
            rampbert.train(make_tiny_config())
        else:
            with pytest.raises(rampbert.Diverged):
                rampbert.train(make_tiny_config())
        (run,) = read_wandb_runs(f"runs/sweep-abc/{name}")
        assert (run["id"], run["config"]["train.max_lr"], run["exit_code"]) == (
            name,
            learning_rate,
            int(learning_rate > 1),
        )
        assert rampbert.load_config(f"runs/sweep-abc/{name}/config.yaml").train.max_lr == learning_rate


@pytest.mark.parametrize(
    "name, message", [("max_lr", "did you mean train.max_lr"), ("lr", "unknown key lr in the sweep")]
)
def test_sweep_parameter_that_matches_no_key_is_an_error(make_tiny_config, monkeypatch, name, message):
    for variable, value in create_trial_environment("one", {name: 1}).items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(rampbert.UserError, match=message):
        rampbert.train(make_tiny_config())


@pytest.mark.parametrize("target", ["wandb.init", "wandb.Run.log", "wandb.Run.finish"])
def test_client_failure_affects_neither_the_run_nor_the_next_one(make_tiny_config, monkeypatch, capsys, target):
    with monkeypatch.context() as patch:
        patch.setattr(target, lambda *args, **kwargs: 1 / 0)
        assert rampbert.train(make_tiny_config(run__use_wandb=True)).finished
    next_run = rampbert.train(make_tiny_config(run__use_wandb=True))
    assert capsys.readouterr().err.count("W&B logging stopped") == 1
    assert len(read_wandb_runs(next_run.dir)[0]["history"]) == 10


def test_offline_run_allows_resume(make_tiny_config):
    resume_modes = []
    rampbert.train(
        make_tiny_config(run__use_wandb=True), callbacks=[lambda *_: resume_modes.append(wandb.run.settings.resume)]
    )
    assert set(resume_modes) == {"allow"}


def test_sweep_yaml_command_runs(text_file):
    sweep = yaml.safe_load((ROOT / "configs/sweep.yaml").read_text())
    values = {name: parameter.get("min") or parameter["values"][0] for name, parameter in sweep["parameters"].items()}
    overrides = [f"--data.sources={text_file}", "--train.max_steps=2", "--run.compile=False", f"--run.dir={Path.cwd()}"]
    macros = {"${env}": [], "${interpreter}": [sys.executable], "${program}": [sweep["program"]]}
    macros["${args}"] = [f"--{name}={value}" for name, value in values.items()]
    command = [argument for item in sweep["command"] for argument in macros.get(item, [item])]
    subprocess.run(
        [*command, *overrides], cwd=ROOT, env=CHILD_ENV | create_trial_environment("one", values), check=True
    )
    (run,) = read_wandb_runs("one")
    assert values.items() <= run["config"].items()
    assert any(sweep["metric"]["name"] in record for record in run["history"])


def test_existing_wandb_run_is_reused_and_left_open(make_tiny_config):
    with wandb.init() as user_run:
        rampbert.train(make_tiny_config(run__use_wandb=True))
        assert wandb.run is user_run
    assert len(read_wandb_runs(".")[0]["history"]) == 10


@pytest.mark.parametrize("api_key", [None, "0" * 40], ids=["no login", "no network"])
def test_logs_offline_without_login_or_network(make_tiny_config, monkeypatch, api_key):
    with socket.socket() as unused_socket:  # bound and never listening
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("NETRC", "no-netrc")
        monkeypatch.setenv("WANDB_API_KEY", api_key) if api_key else monkeypatch.delenv("WANDB_API_KEY", raising=False)
        monkeypatch.setattr("rampbert.metrics.wandb_logger.INIT_TIMEOUT_SECONDS", 4)
        run = rampbert.train(make_tiny_config(run__use_wandb=True))
    assert run.finished and len(read_wandb_runs(run.dir)[0]["history"]) == 10
