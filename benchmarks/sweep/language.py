"""Run a tiny model of each of Transformers' causal model types on three CPU ranks, against the same model unsplit.

    python -m benchmarks.sweep.language [MODEL_TYPE ...] [--write]

It prints the manual's table, and exits with 1 if any result is wrong.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

from benchmarks.sweep.language_models import VOCABULARY, build, model_types
from benchmarks.sweep.runner import WRONG, Result, Sweep
from sp_attn import UnsupportedError
from sp_attn.integrations.transformers import parallelize

TOLERANCE = 1e-4  # of the largest difference, over the largest value
TOKENS, PADDING, NEW_TOKENS = 37, 5, 4

EXACT, TRAINING_ONLY, REFUSED, NOT_BUILT = "Exact", "Exact without generate()", "Refused", "Not built"

_IDS = torch.randint(3, VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(0))
_VALID = torch.arange(TOKENS) >= torch.tensor([[0], [PADDING]])  # the second row is padded on the left


def examine(model_type: str) -> Result:
    """Collective."""
    try:
        stock = build(model_type)
        model = copy.deepcopy(stock)
        expected = _training(stock)
    except Exception as error:
        return Result(NOT_BUILT, repr(error))
    try:
        errors = _errors(_training(parallelize(model), average=True), expected)
    except UnsupportedError as error:
        return Result(REFUSED, str(error))
    except Exception as error:
        return Result(WRONG, f"it raised {error!r}")
    verdict, remark = EXACT, ""
    try:
        expected = _generation(stock)
    except Exception as error:
        verdict, remark = TRAINING_ONLY, f"; the stock generate() raised {error!r}"
    else:
        try:
            errors |= _errors(_generation(model), expected)
        except UnsupportedError as error:
            verdict, remark = TRAINING_ONLY, f"; {error}"
        except Exception as error:
            return Result(WRONG, f"generate() raised {error!r}")
    detail = ", ".join(f"{part} {error:.0e}" for part, error in errors.items()) + remark
    return Result(WRONG if max(errors.values()) > TOLERANCE else verdict, detail)


def _training(model: Any, average: bool = False) -> dict[str, Tensor]:
    loss = model(input_ids=_IDS, labels=_IDS, use_cache=False).loss
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.cat([x.flatten() for x in torch.autograd.grad(loss, weights, materialize_grads=True)])
    if average:
        dist.all_reduce(gradients)
        gradients /= dist.get_world_size()
    with torch.no_grad():
        logits = model(input_ids=_IDS * _VALID, attention_mask=_VALID.long(), use_cache=False).logits
    return {"loss": loss.detach(), "gradients": gradients, "padded logits": logits[_VALID]}


def _generation(model: Any) -> dict[str, Tensor]:
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    returns = {"output_logits": True, "return_dict_in_generate": True}
    outputs = model.generate(_IDS * _VALID, attention_mask=_VALID.long(), do_sample=False, **lengths, **returns)
    return {"tokens": outputs.sequences.float(), "their logits": torch.stack(outputs.logits)}


def _errors(got: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    """The largest over the ranks."""
    errors = torch.stack([(got[part] - x).abs().max() / x.abs().max() for part, x in expected.items()])
    errors = errors.nan_to_num(torch.inf)
    dist.all_reduce(errors, dist.ReduceOp.MAX)
    return dict(zip(expected, errors.tolist(), strict=True))


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    Sweep(model_types(), examine, (EXACT, TRAINING_ONLY, REFUSED, NOT_BUILT), "transformers-models.md").main(__doc__)
