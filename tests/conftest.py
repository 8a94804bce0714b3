import os

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # spinning OpenMP threads starve parallel test workers

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is imported
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")

from helpers import generate_sentences
from hypothesis import settings

import rampbert
from rampbert.config import DataConfig
from rampbert.data.preprocessing.prepare import prepare_directory

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAMPBERT_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text("\n".join(generate_sentences(3000)) + "\n", encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def prepared_directory(text_file, tmp_path_factory):
    """The directory of the tokenizer and shards preprocessed from `text_file`."""
    directory = tmp_path_factory.mktemp("prepared") / "data"
    prepare_directory(
        DataConfig(sources=[text_file], vocab_size=160, tokenizer_type="wordpiece", split=[8, 1, 1]), directory
    )
    return directory


@pytest.fixture(scope="session")
def tokenizer(prepared_directory):
    return rampbert.load_tokenizer(prepared_directory)


@pytest.fixture(scope="session")
def make_tiny_config(prepared_directory):
    """A factory for the config of an 8-step CPU run. Pass overrides as section__key, e.g. train__max_lr=0.1."""
    defaults = {
        "model": {"n_layers": 2, "d_model": 32, "n_heads": 2, "ffn_hidden_size": 48},
        "data": {"train_path": prepared_directory},
        "train": {"seq_len": 16, "micro_batch_size": 4, "max_batch_size": 16, "max_steps": 8, "max_lr": 3e-3},
        "run": {"device": "cpu", "compile": False, "precision": "fp32", "log_interval": 1, "max_val_seqs": 32},
    }

    def make_config(**overrides):
        base = defaults | {"model": {}} if "model__init_from" in overrides else defaults  # the weights set the sizes
        return rampbert.load_config(None, base | {key.replace("__", "."): value for key, value in overrides.items()})

    return make_config
