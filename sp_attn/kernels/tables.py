"""Small index tables that a plan keeps on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Streams whose tables may not be there yet. The event follows them, and is None until a call needs it.
_UNSETTLED: dict[torch.cuda.Stream, torch.cuda.Event | None] = {}


def upload(values: Sequence | Tensor, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Copy host values to `device` without waiting for the work queued there."""
    with torch.inference_mode(False):  # a cached table may later serve a call that needs gradients
        host = torch.as_tensor(values, dtype=dtype, device="cpu")
        if device.type != "cuda":
            return host.to(device)
        _UNSETTLED[torch.cuda.current_stream(device)] = None
        return host.pin_memory().to(device, non_blocking=True)


def await_uploads() -> None:
    """Order the current stream after the tables queued on others, since plans are shared between streams."""
    if not _UNSETTLED or torch.cuda.is_current_stream_capturing():  # a capture starts on an idle device
        return
    for stream, event in list(_UNSETTLED.items()):
        if event is None:
            event = _UNSETTLED[stream] = stream.record_event()
        if event.query():
            _UNSETTLED.pop(stream, None)
        else:
            event.wait()
