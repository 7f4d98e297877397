"""Which calls on a cache with a capacity run as a `DecodeStep`, by the device's own count of tokens."""

from dataclasses import replace
from functools import lru_cache

from sp_attn.backends.select import Choice
from sp_attn.call.request import Form, Request, decide
from sp_attn.errors import UnsupportedError
from sp_attn.kernels.decode import StepShape
from sp_attn.plan.retention import MOST_STEP_TOKENS, Retention, Slots
from sp_attn.runtime.decode_step import DecodeStep
from sp_attn.support.limits import Limit

STEP_BACKENDS = ("auto", "triton", "reference")
WHAT_A_STEP_IS = (
    f"a call with Layout.replicated of 1 to {MOST_STEP_TOKENS} tokens and no mask=, on a ShardedKVCache(capacity=...), "
    "under backend 'auto' (which on a GPU needs Triton for it), 'triton' or 'reference'"
)


@lru_cache(maxsize=64)
def step_for(request: Request, retention: Retention, rank: int) -> DecodeStep | None:
    """`request` is of the new tokens alone. None for a call that the host must plan."""
    form, tokens = request.form, request.queries
    assert tokens is not None
    is_replicated = tokens.size == 1 or not tokens.is_sharded
    if retention.capacity is None or not (is_replicated and request.batch and 0 < tokens.length <= MOST_STEP_TOKENS):
        return None
    backend = None if form.mask else _backend(form, tokens.size)
    if backend is None:
        return None
    left, right = (Limit.TOKENS.most if side < 0 else side for side in form.options.band)
    shape = StepShape(
        *(form.device, form.dtype, request.batch, tokens.length),
        *(form.heads, form.kv_heads, form.head_dim, form.value_dim),
        scale=form.options.softmax_scale or form.head_dim**-0.5,
        softcap=form.options.softcap,
        left=min(left, Limit.TOKENS.most),
        right=min(right, tokens.length),
        retention=retention,
        slots=Slots.for_rank(retention, rank, tokens.size),
    )
    return _step(shape, backend)


# A request changes with the cache's first key mask, and the step that was warmed up must serve it still.
_step = lru_cache(maxsize=64)(DecodeStep)


def _backend(form: Form, size: int) -> Choice | None:
    """Other libraries' kernels are given their lengths by the host, and a named one is never replaced."""
    name = form.options.backend
    if name not in STEP_BACKENDS:
        return None
    if name == "auto":
        name = "reference" if form.device.type == "cpu" else "triton"
    try:
        return decide(form._replace(options=replace(form.options, backend=name)), size).forward
    except UnsupportedError:  # only under `auto`, which has found another backend
        return None
