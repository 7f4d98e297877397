"""Writing steps down one after another, and naming the buffers that they make."""

from sp_attn.plan.geometry.ranges import Range, span
from sp_attn.plan.model import Details
from sp_attn.plan.schedule.steps import MAIN, Allocate, AsRows, Buffer, Cast, Slice, Step


class Writer:
    """Steps go on `stream`, and new buffers' names end in `suffix`. Whoever writes sets both as the work moves on."""

    def __init__(self, details: Details) -> None:
        self.details = details
        self.steps: list[Step] = []
        self.stream = MAIN
        self.suffix = ""
        self.transfers_in_flight = 0
        self.transfers_to_come = 0  # packed, and held back
        self.sum_itemsize = max(details.itemsize, 4)  # sums and LSEs are in fp32, or in fp64 for fp64 inputs
        self.dims = dict.fromkeys(("q", "k", "gate"), details.head_dim)
        self.dims.update(v=details.value_dim, out=details.value_dim, lse=1)
        # Inputs of both passes, by which kernels decide on single pairs. No step needs their shapes.
        present = {"pattern": details.has_pattern, "seed": details.has_dropout}
        self.pair_inputs = {name: Buffer(name, (), 4) for name, is_present in present.items() if is_present}

    @property
    def shares_the_device(self) -> bool:
        """Whether a kernel that comes now may run beside a transfer."""
        return self.transfers_in_flight > 0 or self.transfers_to_come > 0

    def add(self, step: Step) -> None:
        step.stream = self.stream
        self.steps.append(step)

    def buffer(self, name: str, shape: tuple[int, ...], itemsize: int | None = None) -> Buffer:
        """Only a name and a shape: a step must make it."""
        return Buffer(name + self.suffix, shape, itemsize or self.details.itemsize)

    def rounded_buffer(self, name: str, shape: tuple[int, ...]) -> Buffer:
        return Buffer(f"{name}{self.suffix}:8bit", shape, 1, is_rounded=True)

    def tensor(self, operand: str, rows: int, heads: int, prefix: str = "", itemsize: int | None = None) -> Buffer:
        return self.buffer(prefix + operand, (self.details.batch, rows, heads, self.dims[operand]), itemsize)

    def lse(self, rows: int, heads: int, prefix: str = "") -> Buffer:
        return self.buffer(prefix + "lse", (self.details.batch, heads, rows), self.sum_itemsize)

    def allocate(self, target: Buffer, fill: float | None = None) -> Buffer:
        self.add(Allocate(target, fill))
        return target

    def cast(self, source: Buffer, itemsize: int) -> Buffer:
        if source.itemsize == itemsize:
            return source
        target = Buffer(f"{source.name}:{itemsize * 8}bit", source.shape, itemsize)
        self.add(Cast(source, target))
        return target

    def slice(self, source: Buffer, rows: Range, heads: Range) -> Buffer:
        batch, _, _, dim = source.shape
        shape = batch, span(rows), span(heads), dim
        target = Buffer(source.name + self.suffix, shape, source.itemsize, source.memory)
        self.add(Slice(source, target, rows, heads))
        return target

    def as_rows(self, lse: Buffer) -> Buffer:
        batch, heads, rows = lse.shape
        target = Buffer(f"{lse.name}:rows", (batch, rows, heads, 1), lse.itemsize, lse.memory)
        self.add(AsRows(lse, target))
        return target
