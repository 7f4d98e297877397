"""Video sparse attention on a wave. Its heads have all their tokens, so there is nothing to fetch or merge."""

from sp_attn.plan.schedule.steps import AttendSparse, AttendSparseBackward, Buffer, Operands
from sp_attn.plan.schedule.sums import GradientSum
from sp_attn.plan.schedule.work import WaveResult, WaveWork


class SparseWork(WaveWork):
    def forward(self) -> WaveResult:
        writer, q = self.writer, self.operands["q"]
        _, rows, heads, _ = q.shape
        out = writer.tensor("out", rows, heads, "sparse_")
        fine = writer.tensor("out", rows, heads, "fine_")
        lse = writer.lse(rows, heads, "fine_")
        if q.nbytes:
            writer.add(AttendSparse(self.operands, out, fine, lse))
        else:  # no heads in this wave, or no batch
            for empty in (out, fine, lse):
                writer.allocate(empty)
        return WaveResult(out, lse, saved={"fine": fine, "lse": lse})

    def backward(self, dout: Buffer, saved: Operands, gradients: dict[str, GradientSum]) -> None:
        if not self.operands["q"].nbytes:
            return
        parts = {name: self.writer.buffer(f"d{name}", x.shape) for name, x in self.operands.items()}
        self.writer.add(AttendSparseBackward(dout, self.operands, saved["fine"], saved["lse"], parts))
        for name, part in parts.items():
            gradients[name].add((0, part.shape[1]), part)
