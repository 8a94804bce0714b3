import json
import signal
import subprocess
import sys
import zipfile
from pathlib import Path
from shutil import copytree, ignore_patterns

import pytest
import torch
import transformers
from helpers import ROOT, assert_same_run, run_cli_expecting_error, train_until, write_config_file

import rampbert
from rampbert import BERT, UserError
from rampbert.cli import main
from rampbert.model.encoder import Block


class GainBlock(Block):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, *args):
        return super().forward(*args) * self.gain


class GainBERT(BERT):
    block_class = GainBlock


def test_custom_block_trains_resumes_and_loads(make_tiny_config):
    train_until(make_tiny_config(run__dir="run"), 3, model=GainBERT)
    run, uninterrupted = (
        rampbert.train(make_tiny_config(run__dir="run"), model=GainBERT),
        rampbert.train(make_tiny_config(), model=GainBERT),
    )
    assert run.model.blocks[0].gain != 1
    loaded = rampbert.load_model("run", model=GainBERT)
    torch.testing.assert_close(loaded.state_dict(), uninterrupted.model.state_dict(), atol=0, rtol=0)
    with pytest.raises(UserError, match="model=GainBERT"):
        rampbert.load_model("run")


def test_modified_model_is_not_exported_as_hf_architecture(make_tiny_config):
    model = BERT(rampbert.BERTConfig(vocab_size=160, n_layers=1, d_model=16, n_heads=2))
    model.blocks[0].attention.window_radius = 1  # changes the outputs, but not the state_dict
    run = rampbert.train(make_tiny_config(), model=model)
    assert run.model is model and run.config.model.d_model == 16
    with pytest.raises(ValueError, match="rampbert-custom"):
        transformers.AutoModelForMaskedLM.from_pretrained(run.dir / "final")


def test_custom_model_initializes_from_unmodified_model_weights(make_tiny_config):
    pretrained = rampbert.train(make_tiny_config(train__max_steps=60))
    first_losses = [
        rampbert.train(make_tiny_config(model__init_from=pretrained.dir), model=model_class).metrics[1]["loss"]
        for model_class in (BERT, GainBERT)
    ]
    assert first_losses[0] == first_losses[1] < pretrained.metrics[0]["loss"] - 0.5


def test_callbacks_receive_every_record_and_can_stop_run(make_tiny_config):
    records = []
    run = rampbert.train(
        make_tiny_config(run__dir="run"),
        callbacks=[lambda run, record: records.append(record), lambda run, record: record["step"] == 3 and run.stop()],
    )
    assert records == run.metrics and run.metrics["step"] == [1, 2, 3] and not run.finished
    assert_same_run(rampbert.train(make_tiny_config(run__dir="run")).dir, rampbert.train(make_tiny_config()).dir)


def test_global_state_is_restored_after_success_and_failure(make_tiny_config):
    def get_global_state():
        modes = torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()
        return torch.get_rng_state().tolist(), signal.getsignal(signal.SIGINT), *modes

    def record_state_and_fail(run, record):
        during.extend(get_global_state())
        raise ZeroDivisionError

    with torch.no_grad():
        before, during = get_global_state(), []
        with pytest.raises(ZeroDivisionError):
            rampbert.train(make_tiny_config(run__dir="run", run__deterministic=True), callbacks=[record_state_and_fail])
        assert all(old != new for old, new in zip(before, during, strict=True)) and get_global_state() == before
        assert rampbert.train(make_tiny_config(run__dir="run")).finished and get_global_state() == before


def test_script_with_loader_workers_runs_once_without_main_guard(make_tiny_config):
    path = write_config_file(make_tiny_config(train__train_workers=2, train__in_memory=True))
    script = f"import rampbert\nprint('started', flush=True)\nrampbert.train(rampbert.load_config({path!r}))"
    Path("script.py").write_text(script)
    process = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("started") == 1


def test_html_repr_escapes_text_and_lists_all_records(make_tiny_config):
    run = rampbert.train(make_tiny_config(run__dir="<b>run"))
    for displayable in (run, run.config):
        assert "&lt;b&gt;run" in displayable._repr_html_()
    assert run.metrics._repr_html_().count("<tr>") == 1 + 8 + 2
    assert "parameters" in str(rampbert.plan(make_tiny_config()))


def test_plot_lines_match_run_metrics(make_tiny_config, capsys):
    runs = [rampbert.train(make_tiny_config(run__dir=name, run__val_interval=4)) for name in ("$\\bad$", "_b")]
    loss_axes, batch_size_axes, lr_axes = rampbert.plot(runs, x="tokens", out="a.png").axes
    metrics = runs[0].metrics
    assert loss_axes.lines[0].get_xydata().T.tolist() == [metrics["tokens"], metrics["loss"]]
    assert loss_axes.lines[1].get_xydata().T.tolist() == [metrics["tokens"][3::4], metrics["val_loss"]]
    assert batch_size_axes.lines[0].get_ydata().tolist() == metrics["batch_size"]
    assert lr_axes.lines[0].get_ydata().tolist() == metrics["lr"]
    assert [text.get_text() for text in loss_axes.get_legend().get_texts()] == ["$\\bad$", "_b"]

    assert main(["plot", "_b", "--x=time", "--out=b.pdf"]) == 0
    assert main(["plan", write_config_file(make_tiny_config()), "--plot=c.svg"]) == 0
    assert Path("b.pdf").read_bytes().startswith(b"%PDF") and "<svg" in Path("c.svg").read_text()
    assert "missing/metrics.jsonl" in run_cli_expecting_error(capsys, "plot", "missing", "--out=d.png")


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_executes(path, text_file):
    nbformat, nbclient = pytest.importorskip("nbformat"), pytest.importorskip("nbclient")
    notebook = nbformat.read(path, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    overrides = {"data.sources": str(text_file), "train.max_tokens": 20_000, "run.compile": False}
    cells[0].source = f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{cells[0].source}\nsettings |= {overrides!r}"
    nbclient.NotebookClient(notebook, timeout=300).execute()
    outputs = json.dumps([cell.outputs for cell in cells])
    assert "text/html" in outputs or "image/png" in outputs


def test_wheel_contains_configs_and_no_top_level_modules(text_file):
    copytree(ROOT, "source", ignore=ignore_patterns(".*", "runs", "wandb", "build", "*.egg-info", "__pycache__"))
    build = "from setuptools.build_meta import build_wheel; build_wheel('../dist')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall("site")
    modules = {str(path.relative_to(ROOT)) for path in ROOT.glob("rampbert/**/*.py")}
    assert names == modules | {f"rampbert/configs/{path.name}" for path in ROOT.glob("configs/*.yaml")}
    code = "import rampbert; print(rampbert.__file__, rampbert.load_config('small').model.layer_pattern)"
    stdout = subprocess.check_output([sys.executable, "-c", code], cwd="site", text=True)
    assert "/site/rampbert/" in stdout and "GLLL" in stdout


def test_package_imports_from_parent_directory_of_checkout(tmp_path):
    (tmp_path / "rampbert").mkdir()
    output = subprocess.check_output(
        [sys.executable, "-E", "-c", "import rampbert; print(rampbert.__file__)"], cwd=tmp_path, text=True
    )
    assert output.strip().endswith("__init__.py")
