"""What must be the same on all ranks in a call and in its backward, by the names that an error gives it."""

from sp_attn.call.request import Arguments, Request
from sp_attn.comm.agreement import Claim, printed
from sp_attn.kv_cache import summary


def lasting_claim(request: Request, call: Arguments) -> Claim:
    """The part that is the same for all calls with one key."""
    form, forward, backward = request.form, request.selection.forward, request.selection.backward
    fields = {
        **form.options.printed,
        "backend in use": forward.backend.name + (f" (backward: {backward.backend.name})" if backward else ""),
        "PyTorch's switches": str(form.switches),
        "device": form.device.type,
        "dtype": str(form.dtype),
        "batch size (q.shape[0])": str(request.batch),
        "heads (q.shape[2])": str(form.heads),
        "kv_heads (k.shape[2])": str(form.kv_heads),
        "head_dim (q.shape[3])": str(form.head_dim),
        "value head_dim (v.shape[3])": str(form.value_dim),
        "layout": request.queries.summary if request.queries else "None",
        "kv_layout": request.keys.summary if request.keys and form.has_kv_layout else "None",
        "mask": repr(call.mask),
        "key_mask": "None" if form.mask_heads is None else f"a mask for {form.mask_heads} head(s)",
        "cu_seqlens": printed(request.boundaries),
        "sinks": "given" if form.has_sinks else "None",
        "gate": "given" if form.has_gate else "None",
        "requires_grad": call.gradients() or "no gradients",
        "skip_softmax active": str(form.skipping),
        "return_lse": str(form.returns_lse),
    }
    return Claim(fields | dict.fromkeys(("cache", "timestep", "tag"), "None"))


def with_passing_values(lasting: Claim, call: Arguments) -> Claim:
    """With those that change from call to call, where the call has any."""
    fields = {}
    if call.cache is not None:
        fields["cache"] = summary(call.cache)
    if call.timestep is not None:
        fields["timestep"] = f"{float(call.timestep):.6g}"
    if call.tag is not None:
        fields["tag"] = printed(call.tag)
    return lasting.extended(fields) if fields else lasting


def backward_claim(call_number: int) -> Claim:
    """Ranks that ran equal calls' backwards in different orders would mix gradients."""
    return Claim({"backward of": f"the group's checked call number {call_number}"})
