"""`Quantization`: which parts of a call use 8 bits."""

from dataclasses import dataclass, fields

from sp_attn.plan.rounding import FORMATS


@dataclass(frozen=True)
class Quantization:
    """Each is None, "int8" or "fp8". Inputs and outputs keep their dtype. docs/quantization.md has the errors.

    `kernel` is the arithmetic of the local kernel, and `exchange` the format in which tensors travel between ranks.
    """

    kernel: str | None = None
    exchange: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None:
                continue
            if not isinstance(value, str) or value not in FORMATS:
                raise ValueError(f"Quantization's {field.name} must be None, 'int8' or 'fp8'; got {value!r}")
            object.__setattr__(self, field.name, str.__str__(value))  # a member of a string enum prints otherwise
