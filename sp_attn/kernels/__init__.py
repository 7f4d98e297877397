"""Device code: pack, merge and attention. Triton is imported only when a kernel is first needed."""

from functools import cache
from importlib.util import find_spec


@cache
def runs_triton(device_type: str) -> bool:
    """Whether packs and merges take their Triton kernels. The plain versions give the same results."""
    return device_type == "cuda" and find_spec("triton") is not None
