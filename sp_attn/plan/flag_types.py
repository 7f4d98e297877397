"""Types of the command-line flags that the benchmark and the planner share."""

import argparse

from sp_attn.links import Links


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def link_profile(text: str) -> Links:
    try:
        return Links.load(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
