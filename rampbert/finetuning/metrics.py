"""GLUE's metrics, each a function of (predictions, labels), both of shape [N]."""

from collections.abc import Callable

import numpy as np
from numpy import ndarray


def compute_accuracy(predictions: ndarray, labels: ndarray) -> float:
    """The fraction of correct predictions."""
    return float(np.mean(predictions == labels))


def compute_f1(predictions: ndarray, labels: ndarray) -> float:
    """The F1 score of class 1, for binary labels."""
    return float(2 * np.sum(predictions * labels) / max(1, predictions.sum() + labels.sum()))


def compute_pearson(predictions: ndarray, labels: ndarray) -> float:
    """Pearson correlation, or 0 if either input is constant. For binary labels it equals the Matthews correlation."""
    return float(np.corrcoef(predictions, labels)[0, 1]) if np.ptp(predictions) and np.ptp(labels) else 0.0


def compute_spearman(predictions: ndarray, labels: ndarray) -> float:
    """Spearman rank correlation."""
    return compute_pearson(_compute_ranks(predictions), _compute_ranks(labels))


def _compute_ranks(values: ndarray) -> ndarray:
    """Tied values get their mean rank."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[inverse]


METRICS: dict[str, Callable[[ndarray, ndarray], float]] = {
    "accuracy": compute_accuracy,
    "f1": compute_f1,
    "matthews": compute_pearson,
    "pearson": compute_pearson,
    "spearman": compute_spearman,
}
