"""`SPAttention`'s constructor arguments, validated."""

from ast import literal_eval
from dataclasses import astuple, dataclass, fields
from functools import cached_property
from typing import Any

from sp_attn.backends.select import BACKEND_NAMES
from sp_attn.call.compatibility import Trait, refuse_conflicts
from sp_attn.features.quantization import Quantization
from sp_attn.features.skip_softmax import SkipSoftmax
from sp_attn.features.video_sparse import VideoSparse
from sp_attn.links import Link, Links
from sp_attn.support.checks import flag, integer, integers, positive

STRATEGIES = ("auto", "ulysses", "ring", "gather", "hybrid")

# Kernels hold the scale, the softcap and their ratio in fp32, and multiply them by small constants.
_SMALLEST_FACTOR, _LARGEST_FACTOR = 1e-36, 1e36
# A larger softcap changes no score below 1e22, even in float64, so it means none.
_LARGEST_SOFTCAP = 1e30


@dataclass(frozen=True)
class Options:
    """What shapes a call's plan or result. Values are normalised, so that equal ones print alike."""

    strategy: str
    ulysses_degree: int | None
    backend: str
    causal: bool
    window_size: tuple[int, int]
    softmax_scale: float | None
    softcap: float
    skip_softmax: SkipSoftmax | None
    sparse: VideoSparse | None
    deterministic: bool
    links: Links
    dropout_p: float = 0.0  # modules that the first release pickled have none
    quantization: Quantization | None = None
    rehearses_exchange: bool = False  # for `measure_error`: one rank rounds what several would send

    def __post_init__(self) -> None:
        def normalise(name: str, value: Any) -> None:
            object.__setattr__(self, name, value)

        _check_name("strategy", self.strategy, STRATEGIES)
        _check_name("backend", self.backend, ("auto", *BACKEND_NAMES))
        for name in ("strategy", "backend"):  # a member of a string enum equals its value, but prints otherwise
            normalise(name, str.__str__(getattr(self, name)))
        normalise("ulysses_degree", _degree(self.strategy, self.ulysses_degree))
        normalise("causal", flag("causal", self.causal))
        normalise("deterministic", flag("deterministic", self.deterministic))
        normalise("window_size", _window(self.window_size))
        normalise("softmax_scale", _scale(self.softmax_scale))
        normalise("softcap", _softcap(self.softcap, self.softmax_scale))
        normalise("dropout_p", _dropout(self.dropout_p))
        if not isinstance(self.links, Links):
            raise TypeError(f"links must be a Links(intra=Link(...), inter=Link(...)) or None; got {self.links!r}")
        if not isinstance(self.skip_softmax, SkipSoftmax | None):
            raise TypeError(f"skip_softmax must be a SkipSoftmax(threshold=...) or None; got {self.skip_softmax!r}")
        if not self.skips and self.skip_softmax not in (None, SkipSoftmax()):
            raise ValueError(
                "skip_softmax has a gate or a calibration, but nothing to skip by; set threshold or target_sparsity"
            )
        if not isinstance(self.sparse, VideoSparse | None):
            raise TypeError(f"sparse must be a VideoSparse(grid, sparsity=...) or None; got {self.sparse!r}")
        if self.sparse and self.sparse.grid is None:
            raise ValueError("sparse has no grid; give VideoSparse the tokens' (time, height, width)")
        if not isinstance(self.quantization, Quantization | None):
            raise TypeError(
                f"quantization must be a Quantization(kernel=..., exchange=...) or None; got {self.quantization!r}"
            )
        if self.quantization == Quantization():
            normalise("quantization", None)

    def __hash__(self) -> int:
        return hash(self.recipe)

    @cached_property
    def recipe(self) -> str:
        """All values as one string, which is quick to hash and which a compiled graph can hold."""
        return repr(astuple(self))

    @classmethod
    def from_recipe(cls, recipe: str) -> "Options":
        values = dict(zip((field.name for field in fields(cls)), literal_eval(recipe), strict=False))
        skip, (intra, inter, *rest) = values["skip_softmax"], values["links"]
        values.update(skip_softmax=skip and SkipSoftmax(*skip), links=Links(Link(*intra), Link(*inter), *rest))
        values.update(sparse=values["sparse"] and VideoSparse(*values["sparse"]))
        if quantization := values.get("quantization"):
            values.update(quantization=Quantization(*quantization))
        return cls(**values)

    @cached_property
    def printed(self) -> dict[str, str]:
        return {field.name: repr(getattr(self, field.name)) for field in fields(self)}

    @property
    def band(self) -> tuple[int, int]:
        """The window, with causality as a right side of 0."""
        return self.window_size[0], 0 if self.causal else self.window_size[1]

    @property
    def has_window(self) -> bool:
        return self.band[0] >= 0 or self.band[1] > 0

    @property
    def skips(self) -> bool:
        return self.skip_softmax is not None and self.skip_softmax.is_configured

    @property
    def kernel_format(self) -> str | None:
        return self.quantization.kernel if self.quantization else None

    def traits(self, size: int | None) -> set[Trait]:
        """`size` is the group's, or None while that is unknown."""
        has_ring = self.strategy in ("ring", "gather") or (
            self.strategy == "hybrid" and size is not None and self.ulysses_degree != size
        )
        present = {
            Trait.RING: has_ring,
            Trait.HYBRID: self.strategy == "hybrid",
            Trait.SKIP_SOFTMAX: self.skips,
            Trait.SPARSE: self.sparse is not None,
            Trait.QUANTIZATION: self.quantization is not None,
            Trait.QUANTIZED_KERNEL: self.kernel_format is not None,
            Trait.CUDNN: self.backend == "cudnn",
            Trait.CAUSAL: self.band[1] == 0,
            Trait.WINDOW: self.has_window,
            Trait.SOFTCAP: self.softcap > 0,
            Trait.DROPOUT: self.dropout_p > 0,
        }
        return {trait for trait, holds in present.items() if holds}

    def check_for(self, size: int | None) -> None:
        """Refuse what cannot work on a group of `size` ranks, whatever the tensors."""
        refuse_conflicts(self.traits(size))
        may_have_ring = self.strategy == "hybrid" and size is None  # if it has, that is the error to give
        if self.skip_softmax is not None and self.skip_softmax.needs_calibration and not may_have_ring:
            raise ValueError(
                "skip_softmax has a target_sparsity but no skip-softmax calibration to turn it into a threshold. "
                "Pass calibration=SkipCalibration.load(folder).for_layer(name), or set a threshold."
            )
        if size is not None and self.ulysses_degree is not None and size % self.ulysses_degree:
            divisors = [degree for degree in range(1, size + 1) if size % degree == 0]
            raise ValueError(
                f"ulysses_degree={self.ulysses_degree} must divide the group's size, {size}; use one of {divisors}"
            )


def _check_name(argument: str, value: Any, names: tuple[str, ...]) -> None:
    if value not in names:
        raise ValueError(f"unknown {argument} {value!r}; use one of {', '.join(map(repr, names))}")


def _degree(strategy: str, degree: Any) -> int | None:
    if strategy == "hybrid":
        if degree is None:
            raise ValueError("strategy='hybrid' needs ulysses_degree, a divisor of the group's size; 'auto' picks one")
        return integer("ulysses_degree", degree, 1)
    if degree is not None:
        raise ValueError(f"ulysses_degree belongs to strategy='hybrid'; drop it to use strategy={strategy!r}")
    return None


def _scale(value: Any) -> float | None:
    if value is None:
        return None
    scale = positive("softmax_scale", value, "or None for head_dim ** -0.5")
    if not _SMALLEST_FACTOR <= scale <= _LARGEST_FACTOR:
        raise ValueError(
            f"softmax_scale must lie between {_SMALLEST_FACTOR:g} and {_LARGEST_FACTOR:g}, since kernels compute "
            f"scores in fp32; got {scale:g}. Move the rest of the factor into q."
        )
    return scale


def _softcap(value: Any, scale: float | None) -> float:
    softcap = 0.0 if value == 0 else positive("softcap", value, "or 0 for none")
    if softcap == 0 or softcap > _LARGEST_SOFTCAP:
        return 0.0
    if softcap < _SMALLEST_FACTOR:
        raise ValueError(f"softcap must be {_SMALLEST_FACTOR:g} or more, or 0 for none; got {softcap:g}")
    if scale is not None and not _SMALLEST_FACTOR <= scale / softcap <= _LARGEST_FACTOR:
        raise ValueError(
            f"softmax_scale / softcap must lie between {_SMALLEST_FACTOR:g} and {_LARGEST_FACTOR:g}, since kernels "
            f"hold it in fp32; got {scale:g} / {softcap:g}. Use softcap=0 for none."
        )
    return softcap


def _dropout(value: Any) -> float:
    share = 0.0 if value == 0 else positive("dropout_p", value, "or 0 for none")
    if share >= 1:
        raise ValueError(f"dropout_p is the share of the weights to drop, so it must be below 1; got {share:g}")
    return share


def _window(window_size: Any) -> tuple[int, int]:
    sides = integers("window_size", window_size)
    if len(sides) != 2 or min(sides) < -1:
        raise ValueError(f"window_size must be (left, right), each 0 or more, or -1 for no limit; got {window_size!r}")
    return sides[0], sides[1]
