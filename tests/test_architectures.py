"""Tiny random `transformers` checkpoints of each type load, and their exports are drop-in replacements."""

import json
import shutil
import time
from pathlib import Path

import pytest
import torch
import transformers
from helpers import assert_same_run, create_small_model, run_cli_expecting_error, train_until
from safetensors.torch import load_file, save_file

import rampbert
from rampbert.checkpoint.state import restore_weights
from rampbert.finetuning.classifier import Classifier
from rampbert.model.hf_export import Exporter, export_model
from rampbert.model.loading import has_mlm_head

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
BERT_CONFIG = SIZES | {"hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.3}
ROBERTA_CONFIG = BERT_CONFIG | {"type_vocab_size": 1, "layer_norm_eps": 1e-5, "pad_token_id": 1}
HF_CONFIGS = {
    "bert": BERT_CONFIG,
    "roberta": ROBERTA_CONFIG,
    "xlm-roberta": ROBERTA_CONFIG,
    "camembert": ROBERTA_CONFIG,
    "distilbert": {"dim": 16, "n_layers": 2, "n_heads": 2, "hidden_dim": 24, "attention_dropout": 0.3},
    "modernbert": SIZES
    | {"position_embedding_type": "sans_pos", "local_attention": 8, "global_attn_every_n_layers": 2, "mlp_dropout": 0.3}
    | {"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3},
}


@pytest.fixture
def save_source(tokenizer):
    """A function that saves a random `transformers` model and a tokenizer as "source", and returns the model."""

    def save(model_type, auto_class=transformers.AutoModelForMaskedLM):
        options = {"vocab_size": 160, "max_position_embeddings": 66, "pad_token_id": 0} | HF_CONFIGS[model_type]
        model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **options)).eval()
        for parameter in model.parameters():  # identical initial norms and biases would hide swapped names
            parameter.data += 0.2 * torch.randn_like(parameter)
        model.save_pretrained("source")
        tokenizer.save("source/tokenizer.json")
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "[PAD]", "padding_side": "left"}
        Path("source/tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 48}))
        return model

    return save


def create_padded_batch(pad_id):
    """One full sequence, one with right padding, and one with left padding."""
    mask = torch.ones(3, 13, dtype=torch.long)
    mask[1, 9:], mask[2, :3] = 0, 0
    return {"input_ids": torch.randint(5, 160, (3, 13)).masked_fill(mask == 0, pad_id), "attention_mask": mask}


def read_hf_config(directory):
    """The config as `transformers` parses it, without the path and the keys that only transformers 4 reads."""
    ignored = "_name_or_path", "global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"
    config = transformers.AutoConfig.from_pretrained(directory).to_dict()
    return {name: value for name, value in config.items() if name not in ignored}


def read_max_length(directory):
    return transformers.AutoTokenizer.from_pretrained(directory).model_max_length


def assert_same_tensors(directory, expected_directory):
    actual, expected = (load_file(Path(path, "model.safetensors")) for path in (directory, expected_directory))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("model_type", HF_CONFIGS)
def test_import_matches_transformers_and_export_equals_source(model_type, save_source):
    hf_model = save_source(model_type)
    batch = create_padded_batch(hf_model.config.pad_token_id)
    is_token = batch["attention_mask"].bool()
    logits = rampbert.load_model("source")(**batch)
    torch.testing.assert_close(logits[is_token], hf_model(**batch).logits[is_token], atol=2e-5, rtol=0)
    assert has_mlm_head(Path("source"))

    rampbert.export("source", "copy")
    assert_same_tensors("copy", "source")
    assert read_hf_config("copy") == read_hf_config("source")
    assert transformers.AutoTokenizer.from_pretrained("copy").padding_side == "left" and read_max_length("copy") == 48


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert"])
@pytest.mark.parametrize("auto_class", ["AutoModel", "AutoModelForSequenceClassification"])
def test_headless_model_loads_and_exports_without_a_head(model_type, auto_class, save_source, capsys):
    hf_model = save_source(model_type, getattr(transformers, auto_class))
    batch = create_padded_batch(hf_model.config.pad_token_id)
    is_token, model = batch["attention_mask"].bool(), rampbert.load_model("source")
    expected = hf_model.base_model(**batch).last_hidden_state
    torch.testing.assert_close(model.encode(**batch)[is_token], expected[is_token], atol=2e-5, rtol=0)
    assert not has_mlm_head(Path("source")) and model.head.dense.weight.std().item() == pytest.approx(0.02, rel=0.3)

    new_model = rampbert.BERT(model.config)
    initial_head = {name: tensor.clone() for name, tensor in new_model.head.state_dict().items()}
    restore_weights(new_model, Path("source"))
    torch.testing.assert_close(new_model.head.state_dict(), initial_head, atol=0, rtol=0)

    rampbert.export("source", "copy")
    assert_same_tensors("copy", "source")
    assert read_hf_config("copy") == read_hf_config("source")
    for arguments in [["fill", "source", "a [MASK]"], ["eval", "source"]]:
        assert "source has no MLM head" in run_cli_expecting_error(capsys, *arguments)


def test_head_trained_in_a_custom_loop_is_exported(save_source, tokenizer):
    save_source("bert", transformers.AutoModel)
    model, ids = rampbert.load_model("source"), torch.randint(5, 160, (2, 9))
    model(ids, labels=ids).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    export_model(model, tokenizer, "out")
    torch.testing.assert_close(transformers.AutoModelForMaskedLM.from_pretrained("out")(ids).logits, model(ids))


def test_tied_weights_load_under_the_decoder_names(save_source):
    hf_model, ids = save_source("roberta"), torch.randint(5, 160, (2, 9))
    weights = load_file("source/model.safetensors")
    weights["lm_head.decoder.weight"] = weights.pop("roberta.embeddings.word_embeddings.weight")
    weights["lm_head.decoder.bias"] = weights.pop("lm_head.bias")
    save_file(weights, "source/model.safetensors")
    torch.testing.assert_close(rampbert.load_model("source")(ids), hf_model(ids).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("model_type", ["bert", "roberta", "distilbert", "modernbert"])
def test_classifier_matches_transformers(model_type, save_source, tokenizer):
    batch = create_padded_batch(save_source(model_type).config.pad_token_id)
    batch = {name: tensor[:2] for name, tensor in batch.items()}
    classifier = Classifier(rampbert.load_model("source"), 3, Path("source")).eval()
    classifier.export(tokenizer, ["a", "b", "c"], Path("out"))
    hf_class = transformers.AutoModelForSequenceClassification
    hf_model, loading_info = hf_class.from_pretrained("out", output_loading_info=True)
    assert not any(loading_info.values()) and hf_model.config.model_type == model_type
    token_type_ids = torch.full_like(batch["input_ids"], model_type != "bert")  # only BERT may use them
    torch.testing.assert_close(classifier(**batch, token_type_ids=token_type_ids), hf_model(**batch).logits)


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_adapted_model_keeps_config_and_pooler_through_resume_and_branch(model_type, save_source, make_tiny_config):
    pooler_state = save_source(model_type, transformers.AutoModel).pooler.state_dict()
    expected_config = read_hf_config("source") | {"architectures": [f"{model_type.title()}ForMaskedLM"]}
    config = make_tiny_config(model__init_from="source", run__dir="run")
    checkpoint = train_until(config, 2).dir / "checkpoints/step-00000002"
    rampbert.train(make_tiny_config(model__init_from="source", run__branch_from=checkpoint, run__dir="branch"))
    shutil.rmtree("source")
    rampbert.train(config)
    for directory in ("run/final", "branch/final"):
        assert read_hf_config(directory) == expected_config and read_max_length(directory) == 48
        pooler = transformers.AutoModel.from_pretrained(directory).pooler
        torch.testing.assert_close(pooler.state_dict(), pooler_state, atol=0, rtol=0)


def test_adapted_embedding_model_keeps_its_pooling(save_source, make_tiny_config):
    sentence_transformers = pytest.importorskip("sentence_transformers")
    save_source("bert", transformers.AutoModel)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    entries = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{class_name}"}
        for index, (path, class_name) in enumerate(modules)
    ]
    Path("source/modules.json").write_text(json.dumps(entries))
    Path("source/1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": 16, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    Path("source/1_Pooling/config.json").write_text(json.dumps(pooling))
    run = rampbert.train(make_tiny_config(model__init_from="source"))
    hidden = run.model.encode(torch.tensor([rampbert.load_tokenizer(run.dir).encode("the old fox").ids]))[0, 0]
    embedder = sentence_transformers.SentenceTransformer(str(run.dir / "final"), device="cpu")
    torch.testing.assert_close(embedder.encode("the old fox", convert_to_tensor=True), hidden / hidden.norm())


def test_export_follows_changed_attention_settings(save_source, tokenizer):
    save_source("modernbert")
    model = rampbert.load_model("source", rope_theta=50.0, local_rope_theta=20.0, local_window=4, dropout=0.5)
    export_model(model, tokenizer, "out")
    hf_model, ids = transformers.AutoModelForMaskedLM.from_pretrained("out"), torch.randint(5, 160, (2, 13))
    torch.testing.assert_close(hf_model(ids).logits, model(ids), atol=2e-5, rtol=0)
    assert (hf_model.config.mlp_dropout, hf_model.config.embedding_dropout) == (0.3, 0)


def test_another_tokenizer_replaces_the_files_of_the_source(save_source, tokenizer):
    save_source("bert")
    cased_tokenizer = rampbert.load_tokenizer("source")
    cased_tokenizer.normalizer = None
    export_model(rampbert.load_model("source"), cased_tokenizer, "out")
    ids = transformers.AutoTokenizer.from_pretrained("out")("The Fox")["input_ids"]
    assert ids == cased_tokenizer.encode("The Fox").ids != tokenizer.encode("The Fox").ids


@pytest.mark.parametrize("arch", ["modern", "roberta"])
def test_max_length_is_the_longest_trained_length(arch, make_tiny_config):
    source = None
    for seq_len, expected in [(16, 16), (32, 32), (8, 32)]:
        options = {"model__arch": arch, "model__init_from": source, "train__seq_len": seq_len, "train__max_steps": 1}
        source = rampbert.train(make_tiny_config(**options)).dir / "final"
        assert read_max_length(source) == expected


def test_large_tensors_are_saved_before_the_next_step_changes_them(make_tiny_config, monkeypatch):
    expected = rampbert.train(make_tiny_config())
    write = Exporter.write
    monkeypatch.setattr("rampbert.checkpoint.state.MAX_COPIED_ELEMENTS", 1000)
    monkeypatch.setattr(Exporter, "write", lambda *arguments: time.sleep(0.2) or write(*arguments))
    config = make_tiny_config(run__dir="run", run__save_interval=2)
    train_until(config, 3)
    shutil.rmtree("run/checkpoints/step-00000003")
    assert_same_run(rampbert.train(config).dir, expected.dir)


def test_roberta_has_two_fewer_positions_than_embeddings(save_source, capsys):
    save_source("roberta")
    assert len(rampbert.fill("source", "[MASK]" + " the" * 61)) == 1
    assert "at most 64" in run_cli_expecting_error(capsys, "fill", "source", "[MASK]" + " the" * 62)


@pytest.mark.parametrize(
    "change, message",
    [({"model_type": "mpnet"}, "is a mpnet model"), ({"position_embedding_type": "relative_key"}, "relative_key")],
)
def test_unsupported_model_is_refused_before_its_weights_download(change, message, tokenizer, monkeypatch):
    export_model(create_small_model("classic", vocab_size=160), tokenizer, "snapshot")
    config_path, requested = Path("snapshot/config.json"), []
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | change))
    monkeypatch.setattr("rampbert.utils.hub.download_file", lambda _, name: requested.append(name) or config_path)
    with pytest.raises(rampbert.UserError, match=message):
        rampbert.load_model("owner/model")
    assert requested == ["config.json"]
