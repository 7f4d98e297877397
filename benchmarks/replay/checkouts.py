"""This checkout's sp_attn, and another's beside it in the same process."""

import argparse
import atexit
import importlib
import re
import shutil
import sys
import tempfile
import zlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import sp_attn
from sp_attn import Links


@dataclass(frozen=True)
class Checkout:
    """A copy of the package. Only its public interface is used, so any release will do."""

    name: str
    package: ModuleType
    check: bool  # whether its calls run with the ranks' agreement check

    @property
    def folder(self) -> Path:
        return Path(self.package.__path__[0])

    def options(self, links: Links) -> dict[str, Any]:
        """For its `SPAttention`, which takes only its own class of links."""
        intra = self.package.Link(links.intra.latency, links.intra.bandwidth)
        inter = self.package.Link(links.inter.latency, links.inter.bandwidth)
        return {"check": self.check, "links": self.package.Links(intra, inter, links.ranks_per_node)}


OURS = Checkout("sp_attn", sp_attn, check=True)


def add_baseline_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--baseline", type=_checkout_folder, metavar="FOLDER", help="another checkout, to run beside this one"
    )


def chosen_checkouts(baseline: Path | None) -> list[Checkout]:
    # Replay stands in for this checkout's meetings only, so the other runs without its check.
    return [OURS] if baseline is None else [OURS, Checkout("baseline", _import_renamed(baseline), check=False)]


def _checkout_folder(text: str) -> Path:
    folder = Path(text).expanduser().resolve()
    if not (folder / "sp_attn" / "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} has no sp_attn/__init__.py; name the root folder of a checkout")
    return folder


@cache
def _import_renamed(checkout: Path) -> ModuleType:
    """Import a temporary copy in which the package has another name, in its imports and its operators alike."""
    name = f"sp_attn_{zlib.crc32(bytes(checkout)):08x}"
    root = Path(tempfile.mkdtemp(prefix="sp_attn_baseline_"))
    atexit.register(shutil.rmtree, root)  # no sooner, since kernels are imported on first use
    shutil.copytree(checkout / "sp_attn", root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (root, *root.rglob("*")):  # the checkout may be read-only, and the copy has its permissions
        path.chmod(0o700)
    for path in root.rglob("*.py"):
        path.write_bytes(re.sub(rb"\bsp_attn\b", name.encode(), path.read_bytes()))
    sys.path.append(str(root))
    return importlib.import_module(name)
