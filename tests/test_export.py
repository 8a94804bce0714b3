"""An export either matches the trained model in `transformers`, or is marked as a custom architecture."""

import json
import os
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, create_small_model, run_cli_expecting_error, train_until

import rampbert
from rampbert.model.hf_export import CUSTOM_MODEL_TYPE, export_model

BUILT_IN_CONFIGS = [path.stem for path in sorted(ROOT.glob("configs/*.yaml")) if path.stem != "sweep"]


def read_exported_config(directory):
    return json.loads(Path(directory, "config.json").read_text())


@pytest.mark.parametrize("name", BUILT_IN_CONFIGS)
def test_keys_of_transformers_4_describe_the_same_model(name, tokenizer):
    model_config = asdict(rampbert.load_config(name).model) | {"d_model": 24, "ffn_hidden_size": 8, "vocab_size": 160}
    export_model(create_small_model(**model_config), tokenizer, "out")
    saved = read_exported_config("out")
    period = saved["global_attn_every_n_layers"]
    expected_types = [
        "sliding_attention" if layer % period else "full_attention" for layer in range(model_config["n_layers"])
    ]
    assert saved["layer_types"] == expected_types
    assert (saved["global_rope_theta"], saved["local_rope_theta"]) == (
        model_config["rope_theta"],
        model_config["local_rope_theta"],
    )
    assert (saved["attention_dropout"], saved["initializer_cutoff_factor"]) == (0, 2)


@pytest.mark.parametrize(
    "pattern, period", [("GLL", 3), ("GLLLLLLL", 5), ("G", 1), ("LG", None), ("GGL", None), ("L", None)]
)
def test_layer_pattern_that_transformers_4_cannot_express_has_no_period(pattern, period, tokenizer):
    export_model(
        create_small_model(n_layers=5, local_window=4, layer_pattern=pattern, vocab_size=160), tokenizer, "out"
    )
    assert read_exported_config("out")["global_attn_every_n_layers"] == period


def use_rms_norm(patch):
    patch.setattr("rampbert.model.encoder.create_norm", lambda config: torch.nn.RMSNorm(config.d_model, config.eps))


PATCHES = {
    "rms norm": use_rms_norm,
    "activation": lambda patch: patch.setattr("rampbert.model.encoder.gelu", lambda x: F.gelu(x, approximate="tanh")),
    "epsilon": lambda patch: patch.setattr(
        "rampbert.model.encoder.create_norm", lambda config: torch.nn.LayerNorm(config.d_model, 1e-6, bias=False)
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_patched_function_is_exported_as_custom_and_loads_only_while_patched(name, make_tiny_config, monkeypatch):
    with monkeypatch.context() as patch:
        PATCHES[name](patch)
        run = rampbert.train(make_tiny_config())
        ids = torch.randint(160, (1, 9))
        assert rampbert.load_model(run.dir)(ids).equal(run.model(ids))
    assert read_exported_config(run.dir / "final")["model_type"] == CUSTOM_MODEL_TYPE
    with pytest.raises(rampbert.UserError, match=r"trained with a modified BERT.*model=model\.BERT"):
        rampbert.load_model(run.dir)


@pytest.mark.parametrize("arch", ["modern", "classic"])
@pytest.mark.parametrize("scale", [1.0, 1.01])
def test_hook_makes_export_custom_only_if_it_changes_output(arch, scale, tokenizer):
    model = create_small_model(arch, vocab_size=160)
    model.blocks[1].attention.register_forward_hook(lambda module, inputs, output: output * scale)
    export_model(model, tokenizer, "out")
    assert (read_exported_config("out")["model_type"] == CUSTOM_MODEL_TYPE) == (scale != 1)


def test_sampled_softmax_model_retrains_and_exports_as_modernbert(make_tiny_config):
    model = rampbert.train(make_tiny_config(train__negatives=20)).model
    assert model.head.negatives is None
    assert (
        read_exported_config(rampbert.train(make_tiny_config(), model=model).dir / "final")["model_type"]
        == "modernbert"
    )


def test_commands_verify_checkpoint_checksums(make_tiny_config, capsys):
    train_until(make_tiny_config(run__dir="run"), 2)
    path = Path("run/checkpoints/step-00000002/model.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-4] + bytes([content[-4] ^ 1]) + content[-3:])
    Path("a.csv").write_text("text,label\n" + "".join(f"fox {index},{index % 2}\n" for index in range(50)))
    for command, *arguments in [["export", "--out=out"], ["eval"], ["fill", "[MASK]"], ["finetune", "--data=a.csv"]]:
        assert "does not match its checksum" in run_cli_expecting_error(capsys, command, "run", *arguments)


def test_weight_files_respect_umask(make_tiny_config):
    previous_umask = os.umask(0o027)
    try:
        run = rampbert.train(make_tiny_config())
    finally:
        os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in run.dir.rglob("*.safetensors")} == {0o640}


def test_model_card_has_no_local_path_after_init_from_is_moved(make_tiny_config):
    rampbert.train(make_tiny_config(run__dir="private/secret"))
    config = make_tiny_config(run__dir="run", model__init_from="private/secret")
    train_until(config, 2)
    Path("private").rename("moved")
    rampbert.train(config)
    cards = [path.read_text() for path in Path("run").rglob("README.md")]
    assert cards and not any("private" in card or "secret" in card for card in cards)


def test_hook_that_acts_only_on_the_mask_token_is_detected(tokenizer):
    model = create_small_model(vocab_size=50_000)
    model.embeddings.tokens.register_forward_hook(lambda module, inputs, output: output * (inputs[0] != 4)[..., None])
    export_model(model, tokenizer, "out")
    assert read_exported_config("out")["model_type"] == CUSTOM_MODEL_TYPE
