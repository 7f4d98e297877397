"""Which keys a layer's queries see, read from the mask function that Transformers composed for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from sp_attn.errors import UnsupportedError


class Pattern(NamedTuple):
    """Without padding and documents, which the step knows."""

    causal: bool = False
    before: int | None = None  # how many earlier tokens a query sees at most
    after: int | None = None  # and how many later ones
    chunk: int | None = None  # a query sees only its own chunk of this many tokens
    # [batch, cached and new tokens]: those with the same number, 0 or more, also see each other
    spans: Tensor | None = None
    spans_before: int | None = None  # like `before`, inside a span


def pattern_of(function: Callable[..., Any]) -> Pattern:
    """Transformers keeps a mask's parts only in the closures of its functions."""
    name, bound = _opened(function)
    match name:
        case "causal_mask_function":
            return Pattern(causal=True)
        case "bidirectional_mask_function" | "packed_sequence_mask_function":
            return Pattern()
        case "remap_positions_for_packed_sequence":
            return pattern_of(bound["mask_function"])
        case "sliding_window_overlay":
            return Pattern(before=bound["sliding_window"] - 1)
        case "sliding_window_bidirectional_overlay":
            return Pattern(before=bound["sliding_window"], after=bound["sliding_window"])
        case "chunked_overlay":
            return Pattern(chunk=bound["chunk_size"])
        case "and_masks" if len(bound["mask_functions"]) == 2:
            return _both(*map(pattern_of, bound["mask_functions"]))
        case "or_masks" if len(bound["mask_functions"]) == 2:
            base, overlay = bound["mask_functions"]
            name, bound = _opened(overlay)
            pattern = pattern_of(base)
            if name == "blockwise_overlay" and pattern.causal and pattern.chunk is None and pattern.spans is None:
                return pattern._replace(spans=bound["block_sequence_ids"])
    raise _unknown(name)


def _opened(function: Callable[..., Any]) -> tuple[str, dict[str, Any]]:
    """The name of the function that made it, and the values that it closes over."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        raise _unknown(getattr(function, "__qualname__", repr(function)))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    return function.__qualname__.partition(".")[0], dict(zip(function.__code__.co_freevars, values, strict=True))


def _both(a: Pattern, b: Pattern) -> Pattern:
    def least(x: int | None, y: int | None) -> int | None:
        return y if x is None else x if y is None else min(x, y)

    if b.spans is not None or (a.chunk and b.chunk):
        raise _unknown("two overlays")
    if a.spans is not None and b._replace(before=None) != Pattern():
        raise _unknown("spans that are cut by more than a window")
    return Pattern(
        causal=a.causal or b.causal,
        before=least(a.before, b.before),
        after=least(a.after, b.after),
        chunk=a.chunk or b.chunk,
        spans=a.spans,
        spans_before=None if a.spans is None else least(a.spans_before, b.before),
    )


def _unknown(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"the model adds a pattern of its own to the attention mask ({name}); only windows, chunks and image spans "
        "are supported"
    )
