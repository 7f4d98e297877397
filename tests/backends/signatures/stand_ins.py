"""Modules whose functions have a real release's signatures, and record their arguments without computing."""

import json
import sys
from importlib import metadata
from inspect import Parameter, Signature
from types import ModuleType

import torch

from tests.backends.signatures.extract import DATA

RELEASES = json.loads(DATA.read_text())


def signature(recorded):
    positional, _, keyword_only = recorded.partition("*")
    kinds = ((positional, Parameter.POSITIONAL_OR_KEYWORD), (keyword_only, Parameter.KEYWORD_ONLY))
    return Signature(
        [
            Parameter(name.rstrip("="), kind, default=None if name.endswith("=") else Parameter.empty)
            for names, kind in kinds
            for name in names.split()
        ]
    )


def result(name, arguments):
    """Zeros in the shapes that the function documents."""
    q = arguments["qkv"][0] if "qkv" in arguments else arguments.get("q", arguments.get("query"))
    if name == "_flash_attn_bwd":
        return tuple(torch.zeros_like(arguments[x]) for x in "qkv")
    lse = torch.zeros(q.shape[:-1])
    if name == "trtllm_fmha_v2_prefill":
        lse = torch.ones(*lse.shape, 2)
    elif name.startswith("_flash_attn") or name == "flash_attn_func":
        lse = lse.mT
    return torch.zeros_like(q), lse


def install(monkeypatch, release, module_name=None):
    """Put `release` in `sys.modules`. Returns a list that gains each call's named arguments."""
    module = ModuleType(module_name or RELEASES[release]["module"])
    package = ModuleType(module.__name__.partition(".")[0])
    package.__version__ = release.partition("==")[2]
    calls = []

    def define(name, recorded):
        def function(*args, **kwargs):
            calls.append(function.__signature__.bind(*args, **kwargs).arguments)
            return result(name, calls[-1])

        function.__signature__, function.__module__ = signature(recorded), module.__name__
        return function

    for name, recorded in RELEASES[release]["functions"].items():
        vars(module)[name] = vars(package)[name] = define(name, recorded)
    versions, real_version = dict([release.split("==")]), metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: versions.get(name) or real_version(name))
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return calls
