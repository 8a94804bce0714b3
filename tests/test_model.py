from pathlib import Path

import pytest
import torch
import transformers
from helpers import create_small_model
from safetensors.torch import load_file

from rampbert import load_model
from rampbert.distributed.context import DistributedContext
from rampbert.distributed.parallelize import parallelize_model
from rampbert.model.hf_conversion import convert_weights_to_hf
from rampbert.model.hf_export import Exporter, export_model

VARIANTS = {
    "modern": {},
    "windows": {"n_layers": 4, "local_window": 4, "layer_pattern": "LLG", "rope_theta": 500, "local_rope_theta": 20},
    "classic": {"arch": "classic"},
    "roberta": {"arch": "roberta"},
    "distilbert": {"arch": "distilbert"},
}
HF_CLASSES = {"modern": "ModernBert", "classic": "Bert", "roberta": "Roberta", "distilbert": "DistilBert"}
HAS_TOKEN_TYPES = ("classic", "roberta")


@pytest.fixture(params=VARIANTS)
def model(request):
    model = create_small_model(vocab_size=160, dropout=0.1, **VARIANTS[request.param]).eval()
    for name, parameter in model.named_parameters():  # identical initial norms and biases would hide swapped names
        parameter.data += torch.randn_like(parameter) * (0.003 if "tokens" in name else 0.3)
    return model


def create_padded_batch(model):
    mask = (torch.arange(13) < torch.tensor([[13], [11]])).long()
    batch = {"input_ids": torch.randint(5, 160, (2, 13)) * mask, "attention_mask": mask}
    return batch | ({"token_type_ids": torch.randint(2, (2, 13))} if model.config.arch in HAS_TOKEN_TYPES else {})


def test_logits_and_gradients_match_transformers(model, tokenizer):
    export_model(model, tokenizer, "out")
    hf_model, loading_info = transformers.AutoModelForMaskedLM.from_pretrained("out", output_loading_info=True)
    assert not any(loading_info.values())
    assert type(hf_model).__name__ == HF_CLASSES[model.config.arch] + "ForMaskedLM"
    assert hf_model.get_output_embeddings().weight is hf_model.get_input_embeddings().weight

    batch = create_padded_batch(model)
    torch.testing.assert_close(model(**batch), hf_model(**batch).logits, atol=1e-5, rtol=0)

    positions, labels = torch.tensor([[1, 5, 12], [3, 7, 2]]), torch.tensor([[9, 20, 31], [7, 7, -100]])
    loss = model(**batch, positions=positions, labels=labels)
    hf_loss = hf_model(**batch, labels=torch.full((2, 13), -100).scatter(1, positions, labels)).loss
    torch.testing.assert_close(loss, hf_loss)
    (loss + hf_loss).backward()
    native_gradients = convert_weights_to_hf({name: p.grad for name, p in model.named_parameters()}, model.config.arch)
    assert len(native_gradients) == len(list(hf_model.parameters()))
    for name, gradient in native_gradients.items():
        torch.testing.assert_close(gradient, hf_model.get_parameter(name).grad, atol=1e-5, rtol=1e-3, msg=name)


def test_export_round_trips(model, tokenizer):
    export_model(model, tokenizer, "out")
    batch = create_padded_batch(model)
    assert load_model("out")(**batch).equal(model(**batch))


def test_compiled_model_exports_hf_parameter_names(model, tokenizer):
    exporter = Exporter(model, tokenizer)
    with parallelize_model(model, DistributedContext(), compiled=True, recompute=True):
        exporter.export(model.state_dict(), Path("out"))
    hf_model = transformers.AutoModelForMaskedLM.from_pretrained("out")
    assert set(load_file("out/model.safetensors")) == set(dict(hf_model.named_parameters()))


def test_exported_tokenizer_gives_same_ids(model, tokenizer):
    export_model(model, tokenizer, "out")
    hf_tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert hf_tokenizer("Hello É [MASK]")["input_ids"] == tokenizer.encode("Hello É [MASK]").ids
    assert (hf_tokenizer.pad_token_id, hf_tokenizer.mask_token_id) == (0, 4)
    assert ("token_type_ids" in hf_tokenizer("a", "b")) == (model.config.arch in HAS_TOKEN_TYPES)


def test_padding_does_not_change_logits(model):
    ids = torch.randint(5, 160, (1, 9))
    padded = torch.nn.functional.pad(ids, (0, 7))
    torch.testing.assert_close(model(padded, padded != 0)[:, :9], model(ids))


def test_fully_padded_sequence_is_finite_in_fp16(model):
    ids = torch.tensor([[5, 6, 7, 8], [0, 0, 0, 0]])
    with torch.autocast("cpu", torch.float16):
        loss = model(ids, ids != 0, labels=ids.masked_fill(ids == 0, -100))
    loss.backward()
    assert loss.isfinite() and all(p.grad.isfinite().all() for p in model.parameters())


def test_dropout_applies_only_in_training(model):
    ids = torch.randint(160, (2, 9))
    assert model(ids).equal(model(ids)) and not model.train()(ids).equal(model(ids))


def test_norms_and_biases_are_not_decayed(model):
    decayed, undecayed = model.get_optim_groups(0.1)
    assert (decayed["weight_decay"], undecayed["weight_decay"]) == (0.1, 0.0)
    assert set(undecayed["params"]) == {p for name, p in model.named_parameters() if "norm" in name or "bias" in name}
    assert set(decayed["params"]) == set(model.parameters()) - set(undecayed["params"])
