"""The scaling rules: a model's size, its step size, learning rate and weight decay, from the length of its run.

They are pure functions, and each constant names its source. docs/results.md has their tests.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from tenfold.errors import UserError
from tenfold.model.config import ModelConfig, round_up

# nanochat's proportions, in scripts/base_train.py at 92d63d4. It counts the head's parameters too, and we count only
# the blocks'. That matters for small models, which are mostly their head, and which a GPU runs less efficiently.
TOKENS_PER_PARAMETER, _WIDTH_PER_LAYER, _HEAD_SIZE = 12, 64, 128
_MAX_LAYERS = 64

# Muennighoff et al. (2023, arXiv 2305.16264) found that four epochs are nearly as good as new text. By their fit a
# larger model still gains on the same text, but less and less, so spare time at most doubles its size.
MAX_EPOCHS, _MAX_GROWTH = 4, 2

# A step has this many times the square root of the run's tokens, D. From one to ten billion tokens, and before it is
# rounded down, that lies between two fits: 0.58 D^0.571 tokens (Li et al. 2025, arXiv 2503.04715), and 0.0306 D^0.383
# sequences of 2,048 (Bergsma et al. 2025, arXiv 2505.13738). Below 67M tokens it gives no more than 16,384, which beat
# 32,768 in our runs of 12M.
_STEP_PER_ROOT_TOKEN = 4

# The default learning rates were measured at this step size. AdamW's best grows as the square root of the step (Malladi
# et al. 2022, arXiv 2205.10287), but falls as runs get longer (Bjorck et al. 2024, arXiv 2409.19913), and larger steps
# come with longer runs. The fourth root is our compromise.
_MEASURED_STEP, _LR_EXPONENT = 16_384, 0.25

# Bergsma et al. fit the best timescale of the weight decay, as a fraction of the run, to the tokens a parameter.
_TIMESCALE, _TIMESCALE_EXPONENT = 1.084, -0.527
_WEIGHT_DECAY_RANGE = 0.01, 0.3  # the fit is not trusted for runs of a few hundred steps


def sequences_per_step(run_tokens: float, context: int) -> int:
    """Return the sequences in a step, rounded down to a power of two, which divides evenly among ranks."""
    return 2 ** int(math.log2(max(1.0, _STEP_PER_ROOT_TOKEN * math.sqrt(run_tokens) / context)))


def lr_factor(tokens_per_step: int) -> float:
    return float((tokens_per_step / _MEASURED_STEP) ** _LR_EXPONENT)


def weight_decay(model: ModelConfig, run_tokens: float, tokens_per_step: int, lr: float) -> float:
    timescale_steps = _TIMESCALE * (run_tokens / model.matmul_parameters) ** _TIMESCALE_EXPONENT
    timescale_steps *= run_tokens / tokens_per_step
    least, most = _WEIGHT_DECAY_RANGE
    return float(min(most, max(least, 1 / (lr * timescale_steps))))


def candidates(block: ModelConfig, fixed: Collection[str] = ()) -> list[ModelConfig]:
    """Return the models with this block to choose from, smallest first.

    Those of `layers`, `width` and `heads` that are named in `fixed` keep the block's values.
    """
    models = []
    for depth in range(1, _MAX_LAYERS + 1):
        width = depth * _WIDTH_PER_LAYER
        # Whole heads would double the smallest models from one to the next, so those may have heads of 64.
        width = round_up(width, _HEAD_SIZE) if width > 2 * _HEAD_SIZE else width
        width = round_up(width, 2 * block.heads) if "heads" in fixed else width
        width = block.width if "width" in fixed else width
        heads = block.heads if "heads" in fixed else _heads(width, block)
        with suppress(UserError):  # the block's other keys rule this size out
            models.append(replace(block, layers=block.layers if "layers" in fixed else depth, width=width, heads=heads))
    return list(dict.fromkeys(models))


def _heads(width: int, block: ModelConfig) -> int:
    """Return the number of heads: the fewest of at most 128 each, in a size that attention kernels like if possible."""
    group = block.kv_heads or 1
    if block.head_size:
        return round_up(max(1, width // block.head_size), group)
    counts = range(round_up(-(-width // _HEAD_SIZE), group), width + 1, group)
    return min(counts, key=lambda count: [width % (multiple * count) > 0 for multiple in (64, 16, 2)], default=group)


def best_size(
    models: Sequence[ModelConfig], run_tokens: Callable[[ModelConfig], float], corpus_tokens: int
) -> ModelConfig:
    """Return the model that comes nearest to `TOKENS_PER_PARAMETER`, given the tokens that each has time for."""

    def distance(model: ModelConfig) -> float:
        tokens = min(run_tokens(model), _MAX_GROWTH * MAX_EPOCHS * corpus_tokens)
        return abs(math.log(tokens / (TOKENS_PER_PARAMETER * model.block_parameters)))

    return min(models, key=distance)
