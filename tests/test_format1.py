"""What the first release stored must open and resume, with an empty cache, whatever the defaults are now."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, get_metric_values, read_metrics, run_cli_expecting_error, run_cli_json, train_until

import rampbert
from rampbert.cli import main

FIXTURES = ROOT / "tests/fixtures/format1"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def copy_fixtures(monkeypatch):
    shutil.copytree(FIXTURES, ".", dirs_exist_ok=True)
    # The losses were recorded on a CPU without bf16, where Muon runs in fp32.
    monkeypatch.setattr("torch.cpu.get_capabilities", dict)


def assert_recorded_metrics(name):
    for field, expected in EXPECTED[name].items():
        assert get_metric_values(read_metrics(name), field) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", EXPECTED)
def test_stored_run_resumes_to_its_recorded_losses(name, capsys):
    train_until(f"{name}/config.yaml", 7)
    shutil.rmtree("cache")  # the second start reads the migrated run.json, again with an empty cache
    assert main(["train", f"{name}/config.yaml"]) == 0
    assert_recorded_metrics(name)
    assert not Path("runs").exists()
    scores = run_cli_json(capsys, "eval", name, "--device=cpu")
    assert scores["val_loss"] == pytest.approx(EXPECTED[name]["val_loss"][-1], rel=1e-4)


def test_changed_built_in_config_names_the_command_that_resumes(capsys):
    message = run_cli_expecting_error(capsys, "train", "base", "--run.dir=muon")
    assert "`python train.py muon/config.yaml`" in message


def test_config_that_relied_on_old_defaults_resumes():
    config = rampbert.load_config("muon/config.yaml")
    config.data.tokenizer_type = config.data.split = config.data.documents = None
    rampbert.train(config)
    assert_recorded_metrics("muon")


@pytest.mark.parametrize("key", ["run.branch_from", "model.init_from"])
def test_child_run_on_the_same_text_keeps_the_parents_split(key):
    child = rampbert.train(rampbert.load_config("muon/config.yaml", {"run.dir": "child", key: "muon"}))
    identities = [json.loads(Path(run, "run.json").read_text())["data"] for run in ("muon", child.dir)]
    assert identities[0] == identities[1]


def test_prepared_directory_and_checkpoint_open(capsys):
    manifest = json.loads(Path("prepared/manifest.json").read_text())
    assert run_cli_json(capsys, "inspect", "prepared")["tokens"] == sum(manifest["shards"].values())
    assert len(run_cli_json(capsys, "fill", "adamw", "the [MASK] fox")["guesses"]) == 5
    assert main(["export", "adamw", "--out=exported"]) == 0


def test_export_into_final_does_not_finish_a_stored_run():
    assert main(["export", "adamw", "--out=adamw/final"]) == main(["train", "adamw/config.yaml"]) == 0
    assert_recorded_metrics("adamw")


def test_child_run_on_a_copy_of_the_text_is_rejected():
    shutil.copy("corpus/text.txt", "copy.txt")
    config = rampbert.load_config(
        "muon/config.yaml", {"run.dir": "child", "model.init_from": "muon", "data.sources": "copy.txt"}
    )
    with pytest.raises(rampbert.UserError, match="trained on .*% of this run's validation data"):
        rampbert.train(config)


def test_child_run_on_more_text_keeps_the_split_and_reads_new_formats():
    Path("more").mkdir()
    Path("more/wiki_00").write_text('<doc id="1">\nThe old fox.\n</doc>\n')
    overrides = {"run.dir": "child", "model.init_from": "muon", "data.sources": ["corpus/text.txt", "more"]}
    rampbert.train(rampbert.load_config("muon/config.yaml", overrides))
    (directory,) = json.loads(Path("child/run.json").read_text())["shards"][""]["train_path"]
    splits, parent_splits = rampbert.inspect(directory)["parts"], rampbert.inspect("prepared")["parts"]
    assert sum(split["documents"] for split in splits.values()) == 401
    assert splits["val"]["documents"] == parent_splits["val"]["documents"]


def test_run_resumes_without_its_tokenizer_file():
    Path("tokenizer.json").unlink()
    rampbert.train("spans/config.yaml")
    assert_recorded_metrics("spans")
