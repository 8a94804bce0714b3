"""Count the model's matmul FLOPs and parameters from its config."""

from rampbert.config import TrainConfig
from rampbert.data.masking import get_max_predictions_per_seq
from rampbert.model.encoder import BERTConfig


def count_flops_per_token(model: BERTConfig, train: TrainConfig, forward_size: int | None = None) -> float:
    """The matmul FLOPs that a step executes per token: 6 for each multiply-add, covering forward and backward.

    It accounts for sliding windows and the sampled softmax, and for the last block and the head computing only the
    predicted positions.
    """
    return sum(count_layer_flops(model, train, forward_size))


def count_layer_flops(model: BERTConfig, train: TrainConfig, forward_size: int | None = None) -> list[float]:
    """Each layer's term of `count_flops_per_token`. The last layer's includes the head."""
    d_model, seq_len, predictions = model.d_model, train.seq_len, get_max_predictions_per_seq(train)
    key_counts = [min(seq_len, 2 * (model.get_window_radius(layer) or seq_len) + 1) for layer in range(model.n_layers)]
    projections = d_model * d_model + (3 if model.spec.gated_ffn else 2) * d_model * model.ffn_size
    after_qkv: list[float] = [2 * d_model * key_count + projections for key_count in key_counts]
    candidate_count = (forward_size or train.micro_batch_size) * predictions + (train.negatives or model.vocab_size)
    head = d_model * (d_model + min(candidate_count, model.vocab_size))
    after_qkv[-1] = (after_qkv[-1] + head) * predictions / seq_len
    return [6 * (3 * d_model * d_model + multiply_adds) for multiply_adds in after_qkv]


def count_matrix_parameters(model: BERTConfig) -> int:
    """The parameters of the blocks' matrices and of the token embedding, which are nearly all of them."""
    block_columns = 4 * model.d_model + (3 if model.spec.gated_ffn else 2) * model.ffn_size
    return model.d_model * (model.n_layers * block_columns + model.vocab_size)
