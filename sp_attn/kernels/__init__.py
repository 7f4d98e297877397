"""Device code: pack, merge and attention. Triton is imported only when a kernel is first needed."""

from functools import cache
from importlib.util import find_spec


@cache
def has_triton() -> bool:
    """Without it, packs and merges on a GPU take their plain versions, which give the same results."""
    return find_spec("triton") is not None
