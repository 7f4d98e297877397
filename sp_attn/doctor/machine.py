"""What this machine has: versions, devices, and where each backend can run."""

import platform
from importlib import metadata
from typing import NamedTuple

import torch

from sp_attn.backends.base import Backend, Capabilities
from sp_attn.doctor.cases import Case, cases_for
from sp_attn.doctor.support_table import describe_hardware
from sp_attn.support.devices import arch_of

_LIBRARIES = (
    "sp_attn",
    "triton",
    "flash-attn",
    "flash-attn-3",
    "fa3-fwd",
    "flash-attn-4",
    "flashinfer-python",
    "flash-attn-npu",
)


class UnavailableError(Exception):
    """Why a backend cannot run on this machine."""


class Site(NamedTuple):
    """A device that a backend can run on, and what the installed build of it can do."""

    device: torch.device
    capabilities: Capabilities

    @property
    def cases(self) -> list[Case]:
        return cases_for(self.capabilities, self.device.type, arch_of(self.device))


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version(), "torch": str(torch.__version__)}
    if torch.version.cuda:
        found |= {"CUDA": torch.version.cuda, "cuDNN": str(torch.backends.cudnn.version())}
    for library in _LIBRARIES:
        for distribution in metadata.distributions(name=library):
            found.setdefault(library, distribution.version)
    return found


def devices() -> dict[torch.device, str]:
    """Each device with its name, accelerators first."""
    found = {}
    for kind in ("cuda", "npu"):
        module = getattr(torch, kind, None)  # torch_npu adds `torch.npu`
        if module is None or not module.is_available():
            continue
        for index in range(module.device_count()):
            device = torch.device(kind, index)
            found[device] = module.get_device_name(index) + (f", SM{arch_of(device)}" if kind == "cuda" else "")
    return {**found, torch.device("cpu"): platform.machine()}


def locate(backend: Backend) -> Site:
    """The first device that `backend` can run on."""
    _first_device(backend.capabilities)  # a library is imported only where its hardware is
    try:
        capabilities = backend.probe(backend.capabilities)
    except (ImportError, OSError, RuntimeError) as error:  # a broken extension raises any of these
        raise UnavailableError(str(error)) from error
    return Site(_first_device(capabilities), capabilities)


def _first_device(capabilities: Capabilities) -> torch.device:
    for device in devices():
        fits_arch = capabilities.archs is None or device.type != "cuda" or arch_of(device) in capabilities.archs
        if device.type in capabilities.devices and fits_arch:
            return device
    raise UnavailableError(f"needs {describe_hardware(capabilities)}")
