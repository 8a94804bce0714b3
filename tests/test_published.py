import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from helpers import (
    assert_same_run,
    generate_sentences,
    load_or_skip,
    run_cli_expecting_error,
    train_until,
    write_config_file,
)

import rampbert
from rampbert.cli import main
from rampbert.data.preprocessing.tokenizer_training import train_tokenizer
from rampbert.model.loading import resolve_model_directory

PROSE = (
    "The river rises in the mountains to the north of the city, and flows south through a wide valley before it "
    "reaches the sea. In the spring, when the snow melts, the water can rise very quickly. "
)
requires_all_models = pytest.mark.skipif(
    not os.environ.get("RAMPBERT_TEST_ALL_MODELS"), reason="slow; set RAMPBERT_TEST_ALL_MODELS=1"
)


@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "google-bert/bert-base-cased",
        "answerdotai/ModernBERT-base",
        pytest.param("FacebookAI/roberta-base", marks=requires_all_models),
        "distilbert/distilbert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
        pytest.param("google-bert/bert-base-multilingual-cased", marks=requires_all_models),
        pytest.param("FacebookAI/xlm-roberta-base", marks=requires_all_models),
        pytest.param("intfloat/e5-small-v2", marks=requires_all_models),
    ],
)
def test_published_weights_round_trip_and_have_low_initial_loss(name, make_tiny_config):
    load_or_skip(resolve_model_directory, name)
    assert main(["export", name, "--out", "copy"]) == 0
    hf_tokenizer, copied_tokenizer = map(transformers.AutoTokenizer.from_pretrained, (name, "copy"))
    texts = [PROSE * 4, f"Hello É {hf_tokenizer.mask_token}."]  # longer than ModernBERT's window
    batch = hf_tokenizer(texts, padding=True, return_tensors="pt")
    assert copied_tokenizer(texts, texts, padding=True) == hf_tokenizer(texts, texts, padding=True)
    assert type(copied_tokenizer) is type(hf_tokenizer)
    assert copied_tokenizer.model_max_length == hf_tokenizer.model_max_length
    assert rampbert.load_tokenizer(name).encode(texts[1]).ids == hf_tokenizer(texts[1])["input_ids"]

    is_token, hf_config = batch["attention_mask"].bool(), transformers.AutoConfig.from_pretrained(name)
    has_head = hf_config.architectures[0].endswith("MaskedLM")
    hf_class = transformers.AutoModelForMaskedLM if has_head else transformers.AutoModel
    with torch.no_grad():
        original, copy = (hf_class.from_pretrained(source)(**batch).to_tuple() for source in (name, "copy"))
        torch.testing.assert_close(copy, original, atol=0, rtol=0)
        model = rampbert.load_model(name)
        output = model(**batch) if has_head else model.encode(**batch)
        torch.testing.assert_close(output[is_token], original[0][is_token], atol=2e-3, rtol=0)
    shutil.rmtree("copy")

    Path("a.txt").write_text(PROSE * 8)
    options = {"train__seq_len": 32, "train__max_batch_size": 4, "train__max_steps": 1, "train__max_lr": 1e-5}
    run = rampbert.train(
        make_tiny_config(model__init_from=name, data__sources="a.txt", data__split=[1, 0, 0], **options)
    )
    assert run.metrics[0]["loss"] < (3.5 if has_head else 15) and run.config.model.d_model == hf_config.hidden_size
    shutil.rmtree(run.dir)


@pytest.mark.parametrize("arch", ["modern", "classic"])
def test_init_from_with_longer_seq_len_trains_and_resumes(make_tiny_config, arch):
    first_run = rampbert.train(
        make_tiny_config(model__arch=arch, model__local_window=8, train__max_steps=80, run__dir="first")
    )
    overrides = {"model__init_from": "first", "train__seq_len": 512, "train__max_steps": 3}
    uninterrupted = rampbert.train(make_tiny_config(**overrides))
    assert uninterrupted.metrics[1]["loss"] < first_run.metrics[0]["loss"] - 1
    assert (uninterrupted.config.model.arch, uninterrupted.config.model.d_model) == (arch, 32)
    train_until(make_tiny_config(run__dir="second", **overrides), 2)
    shutil.rmtree("first")
    assert_same_run(rampbert.train(make_tiny_config(run__dir="second", **overrides)).dir, uninterrupted.dir)


def test_incompatible_init_from_error_message(make_tiny_config, capsys):
    run = rampbert.train(make_tiny_config(model__arch="classic"))
    train_tokenizer(list(generate_sentences(40)), 150).save("other.json")

    def get_train_error(**options):
        return run_cli_expecting_error(
            capsys, "train", write_config_file(make_tiny_config(model__init_from=run.dir, **options))
        )

    assert "other.json) is not the tokenizer of model.init_from" in get_train_error(data__tokenizer="other.json")
    assert "512 positions" in get_train_error(train__seq_len=600)
    path = run.dir / "final/config.json"
    saved = json.loads(path.read_text())
    for change, message in [({"hidden_act": "relu"}, "hidden_act=relu"), ({"model_type": "gpt2"}, "is a gpt2 model")]:
        path.write_text(json.dumps(saved | change))
        assert message in get_train_error()


@pytest.mark.parametrize("arch", ["modern", "classic"])
def test_export_loads_with_other_heads_and_has_model_card(make_tiny_config, arch, prepared_directory):
    run = rampbert.train(make_tiny_config(model__arch=arch))
    final_directory = str(run.dir / "final")
    card = Path(final_directory, "README.md").read_text()
    assert "max_lr: 0.003" in card and str(prepared_directory) not in card

    ids = torch.tensor([rampbert.load_tokenizer(final_directory).encode("the old fox").ids])
    hidden = run.model.encode(ids).detach()
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(final_directory)
    torch.testing.assert_close(classifier.base_model(ids).last_hidden_state, hidden)
    embedder = pytest.importorskip("sentence_transformers").SentenceTransformer(final_directory, device="cpu")
    torch.testing.assert_close(embedder.encode("the old fox", convert_to_tensor=True), hidden[0].mean(0))
