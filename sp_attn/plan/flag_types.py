"""Types of the command-line flags that the benchmark and the planner share."""

import argparse

from sp_attn.links import Links
from sp_attn.plan.rounding import FORMATS

FORMATS_METAVAR = "KERNEL-EXCHANGE"


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def formats(text: str) -> tuple[str | None, str | None]:
    """`Quantization`'s kernel and exchange."""
    names = text.split("-")
    if len(names) != 2 or not set(names) <= {*FORMATS, "none"} or set(names) == {"none"}:
        raise argparse.ArgumentTypeError(
            f"expected the kernel's format and the exchange's, such as fp8-int8, int8-none or none-fp8; got {text!r}"
        )
    kernel, exchange = (None if name == "none" else name for name in names)
    return kernel, exchange


def link_profile(text: str) -> Links:
    try:
        return Links.load(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
