"""Builds the functions of ring-flash-attention, and yunchang's copies of them, from a family and a list of options."""

from collections.abc import Callable
from functools import partial
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import torch

from sp_attn.comm.group import GroupRef
from sp_attn.integrations.ring_flash_attn import families, llama3
from sp_attn.integrations.ring_flash_attn.calls import BATCHED, VARLEN, attention_for, errors_shared, unpacked
from sp_attn.support.checks import flag

Function = Callable[..., Any]
Options = dict[str, Any]


class Family(NamedTuple):
    attend: Callable[..., families.Result]
    documents: tuple[str, ...] = ()  # the arguments that follow the tensors, which then have no batch dimension
    reads_causal: bool = False


_DOCUMENTS = ("cu_seqlens", "max_seqlen")
_VIEW = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "heads_k_stride", "local_k_slice")
FAMILIES = {
    "ring_flash_attn": Family(partial(families.in_chunks, zigzag=False)),
    "zigzag_ring_flash_attn": Family(partial(families.in_chunks, zigzag=True)),
    "stripe_flash_attn": Family(families.in_stripes),
    "ring_flash_attn_varlen": Family(partial(families.in_chunks_of_documents, zigzag=False), _DOCUMENTS),
    "zigzag_ring_flash_attn_varlen": Family(partial(families.in_chunks_of_documents, zigzag=True), _DOCUMENTS),
    "llama3_flash_attn_varlen": Family(llama3.in_one_run, _VIEW, reads_causal=True),
}
# The end of a function's name, and its first arguments. Each stacks as many tensors as its name has letters.
PACKINGS = {"func": ("q", "k", "v"), "kvpacked_func": ("q", "kv"), "qkvpacked_func": ("qkv",)}


def make_function(
    name: str, family: Family, tensors: tuple[str, ...], defaults: Options, translate: Callable[..., Options] = dict
) -> Function:
    """`defaults` lists the options in order. `translate` makes them the keywords of `attention_for`."""
    signature = Signature(
        [Parameter(argument, Parameter.POSITIONAL_OR_KEYWORD) for argument in (*tensors, *family.documents)]
        + [Parameter(option, Parameter.POSITIONAL_OR_KEYWORD, default=value) for option, value in defaults.items()]
    )

    @torch.compiler.disable  # it reads boundaries and meets the other ranks on the host
    def run(*args: Any, **kwargs: Any) -> Any:
        options = defaults | signature.bind(*args, **kwargs).arguments
        group = GroupRef(options.pop("group"))
        dimensions = VARLEN if family.documents else BATCHED
        with errors_shared(group):
            qkv = [x for packed in tensors for x in unpacked(packed, options.pop(packed), dimensions, len(packed))]
            documents = {argument: options.pop(argument) for argument in family.documents}
            wants_lse = flag("return_attn_probs", options.pop("return_attn_probs"))
            attention = attention_for(group, **translate(**options))
        if family.reads_causal:
            documents["causal"] = options["causal"]
        if family.documents:
            out, lse = family.attend(attention, group, *(x.unsqueeze(0) for x in qkv), **documents)
            out, lse = out.squeeze(0), lse.squeeze(0)
        else:
            out, lse = family.attend(attention, group, *qkv)
        return (out, lse, None) if wants_lse else out

    def function(*args: Any, **kwargs: Any) -> Any:
        """This rank's output, or with return_attn_probs (out, lse, None). See docs/ring-flash-attn.md."""
        return run(*args, **kwargs)  # torch.compile(run) itself would undo the decorator

    function.__name__ = function.__qualname__ = name
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function
