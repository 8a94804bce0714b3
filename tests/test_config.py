from pathlib import Path

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from rampbert import UserError, load_config
from rampbert.config import parse_overrides
from rampbert.config.generate_docs import update_config_tables


def load_yaml(text, overrides=None, encoding="utf-8"):
    Path("c.yaml").write_bytes(text.encode(encoding))
    return load_config("c.yaml", overrides)


def test_number_formats_are_parsed_by_field_type():
    train = load_yaml(
        "train: {max_lr: 1e-4, end_div_factor: 1.0e3, max_tokens: 1e6, max_steps: 10_000, seed: 010}"
    ).train
    assert (train.max_lr, train.end_div_factor, train.max_tokens, train.max_steps) == (1e-4, 1000.0, 10**6, 10_000)
    assert type(train.max_tokens) is int and train.seed == 10


@pytest.mark.parametrize(
    "text, message",
    [
        ("train: {max_steps: 1.5}", "train.max_steps must be an integer"),
        ("train: {max_steps: true}", "train.max_steps must be a number"),
        ("train: {max_lr: nan}", "train.max_lr must be a finite"),
        ("train: {max_lr: -1}", "train.max_lr must be above 0"),
        ("train: {seq_len: [1, 2]}", "train.seq_len must be a single value"),
        ("train:\n  seed: 1\n  seed: 2", "line 3: seed is defined twice"),
        ("train: {seed: 1}\ntrain.seed: 2", "train.seed is defined twice"),
        ("train: {max_lrr: 1}", "unknown key train.max_lrr in c.yaml; did you mean train.max_lr"),
        ("model: {vocab_size: 1}", "did you mean data.vocab_size"),
        ("trian: {seed: 1}", "did you mean train"),
        ("train: 3", "train must be a mapping of keys"),
        ("train: {optimizer: sgd}", "one of Adam, AdamW"),
        ("train: {fused: true, eight_bit: true}", "train.fused and train.eight_bit cannot both"),
        ("train: {micro_batch_size: 5, max_batch_size: 12}", r"\(12\) must be a multiple"),
        ("train: {epochs: null}", "no budget"),
        ("model: {d_model: 10, n_heads: 4}", "multiple of model.n_heads"),
        ("model: {d_model: 6, n_heads: 2}", "RoPE needs an even"),
        ("data: {sources: a, train_path: b}", "only one of"),
        ("data: {split: [1, 2]}", "three weights"),
        ("extends: c.yaml", "cycle"),
        ("extends: missing.yaml", "missing.yaml"),
        ("extends: base.yaml", "cannot read the config base.yaml.*named base, with no suffix"),
        ("extends: base\ndata: {train_path: }", "data.train_path is empty"),
        ("model: {n_layers: 1e6}", "model.n_layers must be at most"),
        ("model: {d_model: 1e9}", "model.d_model must be at most"),
        ("train: {max_batch_size: 1e9}", "train.max_batch_size must be at most"),
        ('train: {"\\e[2J\\n": 1}', r"unknown key train.\\x1b\[2J\\n in"),
        pytest.param(f"train: {{batch_schedule: [&a '{'1,' * 5000}'{', *a' * 5000}]}}", "YAML aliases", id="aliases"),
        ("- a", "must be a mapping with the sections"),
        ("train: {seed: 1", "c.yaml, line 1"),
        pytest.param("a: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 2_000_000, "too large", id="large"),
    ],
)
def test_invalid_config_error_message(text, message):
    with pytest.raises(UserError, match=message):
        load_yaml(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bom_and_crlf_are_accepted(encoding):
    config = load_yaml("train:\r\n\r\n  optimizer: adamW\r\nrun:\r\n  precision: BF16\r\n", encoding=encoding)
    assert (config.train.optimizer, config.run.precision) == ("AdamW", "bf16")


def test_strings_are_not_converted_interpolated_or_executed():
    config = load_yaml("run:\n  dir: 007\n  wandb_project: ${oc.env:HOME}")
    assert (config.run.dir, config.run.wandb_project) == ("007", "${oc.env:HOME}")
    with pytest.raises(UserError):
        load_yaml("run:\n  dir: !!python/object/apply:os.mkdir [created]")
    assert not Path("created").exists()


def test_extends_is_relative_to_file_and_last_override_applies():
    Path("sub").mkdir()
    Path("sub/a.yaml").write_text("train: {seed: 1, seq_len: 32, epochs: 5}")
    Path("sub/b.yaml").write_text("extends: a.yaml\ntrain: {seed: 2, seq_len: 64}")
    train = load_config(
        "sub/b.yaml", parse_overrides(["--train.seed=3", "--train={'seed': 4}", "--train.seed", "5"])
    ).train
    assert (train.seed, train.seq_len, train.epochs) == (5, 64, 5)


def test_overrides_in_sweep_agent_format():
    arguments = ["--train.eps=1e-05", "--run.compile=False", "--train.max_grad_norm=None", "--data.split=[0.9, 0.1, 0]"]
    config = load_config(None, parse_overrides([*arguments, "--model={'n_layers': 1, 'local_window': None}"]))
    assert (config.train.eps, config.run.compile, config.train.max_grad_norm) == (1e-5, False, None)
    assert (config.data.split, config.model.n_layers) == ([0.9, 0.1, 0.0], 1)


def test_data_override_replaces_base_data_paths():
    assert load_yaml("data: {sources: [a]}", {"data.train_path": "b"}).data.sources == []
    base_yaml = "data: {train_path: a, val_path: b}"
    data = load_yaml(base_yaml, {"data.sources": "c"}).data
    assert (data.sources, data.train_path, data.val_path) == (["c"], None, None)
    assert load_yaml(base_yaml, {"data.val_path": "d", "data.train_path": "c"}).data.val_path == "d"
    assert load_yaml(base_yaml, {"data.sources": "c", "data.train_path": "e"}).data.train_path == "e"


@pytest.mark.parametrize("override", ["--data.train_path=", "--data.sources=[]", "--model.init_from=", "--run.dir= "])
def test_empty_override_is_rejected(override):
    with pytest.raises(UserError, match=f"{override[2:].partition('=')[0]} is empty"):
        load_config("base", parse_overrides([override]))


def test_assigning_to_unknown_key_raises():
    with pytest.raises(AttributeError):
        load_config().train.max_lrr = 1


@given(
    st.floats(1e-12, 1e3),
    st.integers(1, 2**62),
    st.text(min_size=1).filter(lambda text: "\0" not in text and text.strip()),
)
def test_config_round_trips_through_yaml(tmp_path_factory, learning_rate, tokens, project):
    config = load_config(
        None, {"train.max_lr": learning_rate, "train.max_tokens": tokens, "run.wandb_project": project}
    )
    path = tmp_path_factory.getbasetemp() / "resolved.yaml"
    path.write_text(str(config), encoding="utf-8")
    assert load_config(path) == config


def test_config_docs_are_up_to_date():
    page = (ROOT / "docs/config.md").read_text(encoding="utf-8")
    assert page == update_config_tables(page), "run `make docs`"
