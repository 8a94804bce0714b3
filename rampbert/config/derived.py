"""The rules for keys that are `auto`: the batch range and the learning rate. docs/recipe.md gives their evidence."""

import math
import statistics
from dataclasses import replace

from rampbert.config.schema import MAX_BATCH, Config, ModelConfig, TrainConfig

PROVISIONAL_TOKEN_BUDGET = 1e7  # until the data is opened, if `max_tokens` is null

REFERENCE_TOKEN_BUDGET = 7e5

# The tokens of a step at the reference budget, and the exponent with which they grow with the budget.
INITIAL_STEP_TOKENS, INITIAL_EXPONENT = 1024, 0.35  # about the batch size with the lowest loss
FINAL_STEP_TOKENS, FINAL_EXPONENT = 3200, 0.5  # about the largest that costs little loss
MIN_TOKENS_PER_RANK = 1024  # below this, a step on several devices is mostly their all-reduce

# The learning rate at the reference values, and its exponents. It also follows the square root of the step's tokens.
REFERENCE_STEP_TOKENS, REFERENCE_WIDTH = 2048, 128
MUON_LR, MUON_WIDTH_EXPONENT = 4.3e-3, -0.85
ADAM_LR, ADAM_WIDTH_EXPONENT = 4.3e-3, -1.25
LR_BUDGET_EXPONENT = -0.2
# With `model.init_from`, at BERT-base's width and the usual 32 × 128 tokens of a step.
ADAPTATION_LR, ADAPTATION_WIDTH, ADAPTATION_STEP_TOKENS = 5e-5, 768, 4096


def derive_defaults(config: Config, token_budget: float | None = None) -> Config:
    """A copy with a value for each of `train.auto_keys`. With no `token_budget`, they also stay `auto`."""
    if not (auto_keys := config.train.auto_keys):
        return config
    budget = config.train.max_tokens or PROVISIONAL_TOKEN_BUDGET if token_budget is None else token_budget
    relative_budget = budget / REFERENCE_TOKEN_BUDGET
    initial_size, final_size = _derive_batch_range(config.train, relative_budget, config.run.data_parallel_size)
    train = replace(config.train, micro_batch_size=initial_size, max_batch_size=final_size)
    if "max_lr" in auto_keys:
        train.max_lr = _derive_learning_rate(train, config.model, relative_budget)
    if token_budget is None:
        train.auto_keys = auto_keys
    return replace(config, train=train)


def _derive_batch_range(train: TrainConfig, relative_budget: float, rank_count: int) -> tuple[int, int]:
    """`micro_batch_size` and `max_batch_size`. One that the user gave is kept, and the other is fitted to it."""
    best_size = INITIAL_STEP_TOKENS * relative_budget**INITIAL_EXPONENT / train.seq_len
    local_size = max(best_size / rank_count, MIN_TOKENS_PER_RANK / train.seq_len if rank_count > 1 else 1, 1)
    target_size = rank_count * 2 ** round(math.log2(local_size))

    initial_size, final_size = train.micro_batch_size, train.max_batch_size
    if "micro_batch_size" in train.auto_keys:
        initial_size = min(target_size, MAX_BATCH)
        if "max_batch_size" not in train.auto_keys:
            given_size = round(min((size for _, size in train.batch_schedule), default=final_size))
            initial_size = _find_nearest_divisor(given_size, target_size, rank_count)
    if "max_batch_size" in train.auto_keys:
        multiple = max(1, round(_get_best_final_size(train, relative_budget) / initial_size))
        final_size = initial_size * min(multiple, MAX_BATCH // initial_size)
    return initial_size, final_size


def _find_nearest_divisor(number: int, target: int, rank_count: int) -> int:
    """The divisor of `number` nearest in ratio to `target`; if possible, one that the ranks can split equally."""
    step = math.gcd(number, rank_count)
    divisors = [divisor for divisor in range(step, number + 1, step) if number % divisor == 0]
    return min(divisors, key=lambda divisor: abs(math.log(divisor / target)))


def _get_best_final_size(train: TrainConfig, relative_budget: float) -> float:
    return max(1, FINAL_STEP_TOKENS * relative_budget**FINAL_EXPONENT / train.seq_len)


def _derive_learning_rate(train: TrainConfig, model: ModelConfig, relative_budget: float) -> float:
    """The `max_lr` that gives a step of typical size its best learning rate, to two significant digits."""
    typical_size: float = train.max_batch_size
    if train.batch_schedule:
        typical_size = statistics.geometric_mean(size for _, size in train.batch_schedule)
    elif train.anneal_batch_size and train.batch_size_anneal_shape != "linear":  # the geometric mean over the tokens
        typical_size /= (train.max_batch_size / train.micro_batch_size) ** (train.batch_size_anneal_frac / 2)
    # Far past the final size of the rule, the gradient has little noise left for a larger batch to remove.
    step_tokens = min(typical_size, 2 * _get_best_final_size(train, relative_budget)) * train.seq_len

    lr, width_exponent = (MUON_LR, MUON_WIDTH_EXPONENT) if train.optimizer == "Muon" else (ADAM_LR, ADAM_WIDTH_EXPONENT)
    lr *= (model.d_model / REFERENCE_WIDTH) ** width_exponent * (step_tokens / REFERENCE_STEP_TOKENS) ** 0.5
    lr *= max(1, relative_budget) ** LR_BUDGET_EXPONENT
    if model.init_from:
        width_factor = (model.d_model / ADAPTATION_WIDTH) ** ADAM_WIDTH_EXPONENT
        lr = min(lr, ADAPTATION_LR * width_factor * (step_tokens / ADAPTATION_STEP_TOKENS) ** 0.5)
    return float(f"{lr / (typical_size / train.micro_batch_size) ** train.lr_batch_exponent:.2g}")
