"""The part of `train.head_start` that sets a RoPE model's attention: each head reads one neighbouring token.

The projections have no bias, so a direction that all embeddings share acts as one. In the shapes below, V is the
vocabulary size and D `d_model`.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rampbert.kernels.attention import compute_rope_table
from rampbert.model.encoder import BERT

SHARED_RATIO = 1.0  # of an embedding's shared component to the rest of it
SCORE_MARGIN = 3.0  # how far a head's attention score drops one position away from its target offset
REGRESSION_LAYERS = 2  # later layers' inputs no longer resemble the embeddings
RIDGE = 0.2  # added to the embeddings' covariance, relative to its mean eigenvalue
REGRESSION_GAIN = 0.9
HEAD_DENSE_GAIN = 0.3  # small, so that the GELU after it is nearly linear
HEAD_NORM_GAIN = 0.8


def init_attention(model: BERT, sequences: Tensor) -> None:
    """Initialize attention and the head's transform from the token embeddings and a sample of `sequences` [N, T].

    The first layers then compute a linear prediction of each token from its neighbours, and the head passes it on.
    """
    config, embeddings = model.config, model.embeddings.tokens.weight
    d_model, head_dim = config.d_model, config.d_model // config.n_heads
    shared_direction = torch.tensor([1.0, -1.0]).repeat(d_model // 2) / d_model**0.5  # zero mean: LayerNorm keeps it
    projection = torch.eye(d_model) - shared_direction.outer(shared_direction) - 1 / d_model
    # Every token gets exactly the same shared component, because attention scores are proportional to it.
    norm, directions = embeddings.norm(dim=1).mean().item(), F.normalize(embeddings @ projection)
    embeddings.copy_(norm * (directions + SHARED_RATIO * shared_direction))

    probabilities = torch.bincount(sequences.flatten(), minlength=len(directions)) / sequences.numel()
    mean = probabilities @ directions
    regressions = regress_on_neighbours(directions - mean, probabilities, sequences)[: config.n_heads]
    # Maps an embedding after LayerNorm to its direction minus `mean`.
    centering = (projection - mean.outer(shared_direction) / SHARED_RATIO) * ((1 + SHARED_RATIO**2) / d_model) ** 0.5

    for layer, block in enumerate(model.blocks):
        qkv, out = (dict(block.named_parameters()).get(f"attention.{name}.weight") for name in ("qkv", "out"))
        if qkv is None or out is None or (qkv.shape, out.shape) != ((3 * d_model, d_model), (d_model, d_model)):
            continue  # a user-defined block
        _add_position_scores(qkv, shared_direction, config.n_heads, config.get_rope_theta(layer))
        components = slice(layer * head_dim, (layer + 1) * head_dim)  # each layer takes the next strongest ones
        for head, (left, right) in enumerate(regressions if layer < min(REGRESSION_LAYERS, config.n_heads) else []):
            value, output = right[components] @ centering, left[:, components] * REGRESSION_GAIN / norm
            if value.any() and output.any():
                balance = (output.norm() / value.norm()) ** 0.5
                qkv.view(3, -1, head_dim, d_model)[2, head] = value * balance
                out.view(d_model, -1, head_dim)[:, head] = output / balance
    model.head.dense.weight.copy_(HEAD_DENSE_GAIN * (projection + shared_direction.outer(shared_direction) / 2))
    for parameter in model.head.norm.parameters():
        parameter.mul_(HEAD_NORM_GAIN)


def regress_on_neighbours(vectors: Tensor, probabilities: Tensor, sequences: Tensor) -> list[tuple[Tensor, Tensor]]:
    """For the offsets +1, -1, +2, -2, two factors [D, D] of the matrix M = Σ⁻¹ C Σ⁻¹, strongest component first.

    Σ is the covariance of a token's centred vector, and C its covariance with the vector at that offset. To first
    order, `vectors[token] @ M @ vectors[neighbour]` is the pointwise mutual information of the two. The factors are
    those of a canonical correlation analysis.
    """
    covariance = vectors.T @ (vectors * probabilities[:, None])
    ridge = RIDGE * covariance.diagonal().mean() + 1e-6
    whitening = torch.linalg.cholesky(covariance + ridge * torch.eye(len(covariance))).inverse()
    whitened, factors = vectors @ whitening.T, []
    for distance in (1, 2):
        pairs = torch.stack([sequences[:, :-distance].flatten(), sequences[:, distance:].flatten()])
        weights = torch.full(pairs.shape[1:], 1 / pairs.size(1))
        joint = torch.sparse_coo_tensor(pairs, weights, (len(vectors),) * 2, check_invariants=False)
        u, correlations, vh = torch.linalg.svd(whitened.T @ (joint @ whitened))
        signs = (vh @ torch.randn(len(vh))).sign()  # cancels the SVD's own, which rounding could change between ranks
        left, right = whitening.T @ u * signs, whitening.T @ vh.T * signs
        factors += [(left * correlations, right.T), (right * correlations, left.T)]
    return factors


def _add_position_scores(qkv: Tensor, shared_direction: Tensor, head_count: int, rope_theta: float) -> None:
    """Make heads 0, 1, 2, 3, ... attend to the relative positions +1, -1, +2, -2, ...

    The shared direction adds the same vector to every query and key, with the query's rotated by the head's offset, so
    that RoPE aligns the two at that relative position.
    """
    d_model, heads = len(shared_direction), torch.arange(head_count)
    head_dim, distance, sign = d_model // head_count, heads // 2 + 1, (-1) ** heads[:, None]
    cos, sin = compute_rope_table(head_count + 1, head_dim, rope_theta)
    high_frequency = (sin[1] > 0.2).float()  # lower frequencies cannot distinguish adjacent positions
    scale = (SCORE_MARGIN * head_dim**0.5 / (high_frequency @ (1 - cos[1]))) ** 0.5
    amplitudes = scale * ((1 + SHARED_RATIO**-2) / d_model) ** 0.5 * high_frequency
    query, key, _ = qkv.view(3, head_count, 2, -1, d_model)
    query += (amplitudes * torch.stack([cos[distance], sign * sin[distance]], 1))[..., None] * shared_direction
    key[:, 0] += amplitudes[:, None] * shared_direction
