import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, get_metric_values

import rampbert
from rampbert.evaluate import evaluate
from rampbert.model.sampled_softmax import sample_softmax_candidates


def make_inputs(vocab_size=300):
    weight, bias = (
        0.3 * torch.randn(vocab_size, 8),
        -torch.arange(1.0, vocab_size + 1).log()[torch.randperm(vocab_size)],
    )
    return torch.randn(6, 8), weight, bias, torch.tensor([5, 299, -100, 5, 0, 17])


@pytest.mark.parametrize("negatives", [1, 20, 293, 294])
def test_label_logits_are_unchanged(negatives):
    hidden, weight, bias, labels = make_inputs()
    sampled_weight, sampled_bias, sampled_labels = sample_softmax_candidates(weight, bias, labels, negatives)
    assert len(sampled_weight) == 6 + negatives and sampled_labels[2] == -100
    actual = F.nll_loss(F.linear(hidden, sampled_weight, sampled_bias), sampled_labels, reduction="none")
    torch.testing.assert_close(actual, F.nll_loss(F.linear(hidden, weight, bias), labels, reduction="none"))


def test_softmax_denominator_and_its_gradient_are_unbiased():
    hidden, weight, bias, labels = make_inputs()
    exact = F.linear(hidden, weight, bias.requires_grad_()).exp().sum(1)
    samples = (sample_softmax_candidates(weight, bias, labels, 40)[:2] for _ in range(2000))
    estimate = sum(F.linear(hidden, *sample).exp().sum(1) for sample in samples) / 2000
    torch.testing.assert_close(estimate, exact, rtol=0.02, atol=0)
    actual, expected = (torch.autograd.grad(total.sum(), bias)[0] for total in (estimate, exact))
    assert (actual - expected).abs().sum() < 0.05 * expected.sum()


def test_training_is_sampled_and_validation_is_exact(make_tiny_config, prepared_directory):
    exact = rampbert.train(make_tiny_config())
    sampled = rampbert.train(make_tiny_config(train__negatives=40, run__max_rows_per_pass=4))
    assert get_metric_values(sampled.metrics) != get_metric_values(exact.metrics)
    assert get_metric_values(sampled.metrics) == pytest.approx(get_metric_values(exact.metrics), abs=0.15)
    assert get_metric_values(sampled.metrics, "val_loss")[-1] == pytest.approx(
        evaluate(sampled.dir, prepared_directory)["val_loss"], abs=1e-5
    )
    assert_same_run(rampbert.train(make_tiny_config(train__negatives=1000)).dir, exact.dir)
