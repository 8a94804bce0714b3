"""Decide whether `transformers` computes the same function as a model, by comparing their outputs.

Classes and attributes cannot show an edited source file, a patched function or a hook. Both models run on probe weights
in place of their own: fresh weights attend almost uniformly and have no biases, which would hide most differences.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from rampbert.data.tokenizer import SpecialIds
from rampbert.model.encoder import BERT, BERTConfig
from rampbert.model.hf_conversion import convert_config_to_hf, convert_weights_to_hf, get_hf_parameter_names
from rampbert.utils.errors import UserError
from rampbert.utils.filesystem import compute_json_hash, get_cache_directory, read_json, write_json

# Of the logits' standard deviation. Rounding stays below 1e-5, and tanh GELU in place of erf GELU is above 1e-4.
TOLERANCE = 5e-5
PROBE_TOKENS = 160
PADDING_TOKENS = 3
COMPARED_TOKENS = 16  # logits at each position
POOL_OFFSETS = 4096
TOKEN_EMBEDDING = "embeddings.tokens.weight"


def find_difference_from_transformers(model: BERT, special_ids: SpecialIds) -> str | None:
    """Describe how `model` differs from the `transformers` model of its config; None if it does not."""
    config, state = model.config, model.state_dict(keep_vars=True)
    if unmapped := [name for name in state if not get_hf_parameter_names(name, config.arch)]:
        return f"transformers has no weight {unmapped[0]}"

    generator = torch.Generator().manual_seed(0)
    unique_weights = _create_probe_weights(state, config, generator)
    hf_weights = convert_weights_to_hf(
        {name: unique_weights[id(tensor)] for name, tensor in state.items()}, config.arch
    )
    inputs = _create_probe_inputs(config, special_ids, generator)
    expected = _get_reference_logits(convert_config_to_hf(config, special_ids), hf_weights, inputs)
    if expected is None:
        return "its weights have other names or shapes"

    was_training = {module: module.training for module in model.modules()}
    try:
        with _use_exact_inference():
            weights = {name: unique_weights[id(tensor)] for name, tensor in state.items()}
            actual = _select_logits(functional_call(model.eval(), weights, kwargs=inputs))
        error = ((actual - expected).abs().max() / expected.std()).item()
    except Exception as failure:  # the user's forward may reject these inputs in any way
        return f"it failed on a padded fp32 input on the CPU, with {failure!r:.200}"
    finally:
        for module, is_training in was_training.items():
            module.training = is_training
    return None if error <= TOLERANCE else f"its logits differ by {error:.2g} standard deviations"


def has_hooks(module: nn.Module) -> bool:
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any(hooks)


@contextmanager
def _use_exact_inference() -> Iterator[None]:
    """fp32 whatever the caller has set: oneDNN would follow a lowered float32 matmul precision."""
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast("cpu", enabled=False):
        mkldnn: Any = torch.backends.mkldnn
        was_enabled, mkldnn.enabled = mkldnn.enabled, False
        try:
            yield
        finally:
            mkldnn.enabled = was_enabled


def _create_probe_weights(
    state: dict[str, Tensor], config: BERTConfig, generator: torch.Generator
) -> dict[int, Tensor]:
    """By the id of each tensor in `state`. Matrices are views of shared buffers, so memory does not grow with depth."""

    def get_stored_size(name: str) -> int:
        return sum(state[name].shape) if name == TOKEN_EMBEDDING else state[name].numel()

    pool_size = max(map(get_stored_size, state)) + 16 * POOL_OFFSETS
    pool = torch.randn(pool_size, generator=generator, dtype=torch.float32, device="cpu") / math.sqrt(config.d_model)
    # Small residual branches keep a deep post-norm model from mapping every token to one vector.
    small_pool, weights = pool / math.sqrt(config.n_layers), {}
    for index, (name, tensor) in enumerate(state.items()):
        values = (small_pool if tensor.ndim == 1 or ".out." in name else pool)[16 * (index % POOL_OFFSETS) :]
        values = values[: get_stored_size(name)]
        if tensor.ndim == 1:
            values = name.endswith("weight") + 0.2 * math.sqrt(config.d_model) * values
        elif name.startswith("embeddings"):  # small embeddings make the result sensitive to the norm's epsilon
            values = values / 16
        # Overlapping rows: independent ones would take 768 MB and seconds to sample for XLM-R's vocabulary.
        weights[id(tensor)] = (
            values.as_strided(tensor.shape, (1, 1)) if name == TOKEN_EMBEDDING else values.view(tensor.shape)
        )
    return weights


def _create_probe_inputs(config: BERTConfig, special_ids: SpecialIds, generator: torch.Generator) -> dict[str, Tensor]:
    """One padded sequence, longer than the local window's radius, and with every control token."""
    length = min(config.max_positions, PROBE_TOKENS + (config.local_window or 0) // 2)
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (1, length), generator=generator, device="cpu"),
        "attention_mask": (torch.arange(length, device="cpu")[None] < length - PADDING_TOKENS).long(),
    }
    control_ids = torch.tensor(sorted(special_ids.control_ids), device="cpu")[: length // 2]
    inputs["input_ids"][0, 1 : 2 * len(control_ids) : 2] = control_ids.clamp(max=config.vocab_size - 1)
    return inputs | ({"token_type_ids": inputs["input_ids"] % 2} if config.takes_token_type_ids else {})


def _select_logits(logits: Tensor) -> Tensor:
    """[1, length, vocab_size] to [length without padding, about COMPARED_TOKENS]."""
    return logits[0, :-PADDING_TOKENS, :: max(1, logits.size(-1) // COMPARED_TOKENS)]


def _get_reference_logits(
    hf_config: dict[str, Any], weights: dict[str, Tensor], inputs: dict[str, Tensor]
) -> Tensor | None:
    """The logits of `transformers`, or None if it rejects the weights. Cached, because its import takes seconds."""
    samples = {
        name: [tensor.shape, tensor.stride(), tensor[:2].flatten()[:2].tolist()] for name, tensor in weights.items()
    }
    key = [hf_config, samples, inputs["input_ids"].tolist(), version("transformers"), torch.__version__]
    path = get_cache_directory() / "reference_logits" / f"{compute_json_hash(key)}.json"
    with suppress(UserError):
        return torch.tensor(read_json(path)["logits"], dtype=torch.float32, device="cpu")

    import transformers
    from transformers.initialization import no_init_weights

    with _use_exact_inference():
        with torch.device("cpu"), no_init_weights():
            config = transformers.AutoConfig.for_model(**hf_config)
            reference = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="eager").eval()
        reference.tie_weights()
        parameters = dict(reference.named_parameters(remove_duplicate=False))  # a tied one has two names
        expected_shapes = {parameter: parameter.shape for parameter in parameters.values()}
        if expected_shapes != {parameters.get(name): tensor.shape for name, tensor in weights.items()}:
            return None
        logits = _select_logits(functional_call(reference, weights, kwargs=inputs).logits)
    with suppress(OSError):  # a read-only cache only costs time
        write_json(path, {"logits": logits.tolist()})
    return logits
