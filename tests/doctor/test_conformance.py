"""The doctor's suite on every backend that can run here, and proof that the suite catches faults."""

import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from sp_attn.backends import reference
from sp_attn.backends.select import ALL_BACKENDS
from sp_attn.doctor import __main__ as doctor
from sp_attn.doctor import eight_bits, machine
from sp_attn.doctor.cases import cases_for
from sp_attn.doctor.conformance import check
from sp_attn.kernels.rounding import plain

(REFERENCE,) = reference.BACKENDS


def every_case():
    for backend in ALL_BACKENDS:
        try:
            site = machine.locate(backend)
        except machine.UnavailableError as reason:
            skip = pytest.mark.skip(reason=f"{backend.label}: {reason}")
            yield pytest.param(backend, None, None, id=backend.label, marks=skip)
        else:
            # Triton's interpreter takes seconds a case, and `test_attention_kernels` covers it.
            step, marks = (8, pytest.mark.slow) if "interpreter" in backend.label else (1, ())
            for case in site.cases[::step]:
                yield pytest.param(backend, site, case, id=f"{backend.label}: {case.title}", marks=marks)


def faults(backend, capabilities, case, device):
    return [str(finding) for finding in check(backend, capabilities, case, device) if not finding.passed]


@pytest.mark.filterwarnings("ignore:::triton.runtime.interpreter")
@pytest.mark.parametrize(("backend", "site", "case"), list(every_case()))
def test_backend_matches_float64(backend, site, case):
    assert faults(backend, site.capabilities, case, site.device) == []


@pytest.mark.parametrize("backend", ALL_BACKENDS, ids=lambda backend: backend.label)
def test_no_build_passes_for_want_of_cases(backend):
    can = backend.capabilities
    cases = cases_for(can, can.devices[0], min(can.archs) if can.archs else None)
    assert {"full", "low scores, 192 tokens", "nan in k, 300 keys"} <= {case.name for case in cases}


def faulty(forward=None, backward=None, params=None):
    """The reference backend with a fault: each function wraps or changes the part it is named for."""

    class Faulty(reference.ReferenceKernel):
        def __init__(self, blocks, given):
            super().__init__(blocks, params(given) if params else given)

        def forward(self, *arguments):
            return forward(super().forward, *arguments) if forward else super().forward(*arguments)

        def backward(self, *arguments):
            return backward(self, *arguments) if backward else super().backward(*arguments)

    return replace(REFERENCE, kernel=Faulty)


def with_lse(change):
    def forward(run, *arguments):
        out, lse = run(*arguments)
        return out, change(lse)

    return faulty(forward)


def ignores_strides(run, q, k, v, mask):
    return run(q, k, v.as_strided(v.shape, v.contiguous().stride()), mask)


def interleaves_kv_heads(run, q, k, v, mask):
    return run(q, k.repeat(1, 1, 2, 1), v.repeat(1, 1, 2, 1), mask)


def loses_late_keys(run, q, k, v, mask):
    return run(q, k, v * (torch.arange(v.shape[1]) < 299).view(-1, 1, 1), mask)


def overwrites_q(run, q, k, v, mask):
    result = run(q, k, v, mask)
    q[0, 0, 0, 0] = 0
    return result


def uses_its_own_lse(kernel, dout, q, k, v, out, lse, mask):
    return reference.ReferenceKernel.backward(kernel, dout, q, k, v, *kernel.forward(q, k, v, mask), mask)


def leaves_half_a_tile_unmasked(kernel, dout, q, k, v, out, lse, mask):
    """Padding has scores of 0 and keys of 0, which is harmless until its weight overflows."""
    dq, dk, dv = reference.ReferenceKernel.backward(kernel, dout, q, k, v, out, lse, mask)
    padding = (-lse).exp().mT.unsqueeze(3) * 0 if k.shape[1] % 128 == 64 else 0
    return (dq + padding).to(dq.dtype), dk, dv


def does_not_shift_scores(run, *arguments):
    out, lse = run(*arguments)
    return out, lse.exp().log()


def hides_nan(run, *arguments):
    return tuple(x.nan_to_num(neginf=-math.inf) for x in run(*arguments))


FAULTS = {
    "unmasked padding": (faulty(backward=leaves_half_a_tile_unmasked), "low scores, 192 tokens", "dq"),
    "unshifted scores": (faulty(does_not_shift_scores), "high scores, 128 tokens", "LSE"),
    "LSE 0 for -inf": (with_lse(lambda lse: lse.nan_to_num(neginf=0)), "keys that overflow, 3 keys", "LSE"),
    "hidden NaN key": (faulty(hides_nan), "nan in k, one key", "finite outputs"),
    "hidden inf value": (faulty(hides_nan), "inf in v, one row", "finite outputs"),
    "LSE in base 2": (with_lse(lambda lse: lse / math.log(2)), "16 tokens", "LSE"),
    "+inf on empty rows": (with_lse(lambda x: x.masked_fill(x.isinf(), math.inf)), "key mask", "LSE"),
    "default scale": (faulty(params=lambda p: p._replace(scale=p.head_dim**-0.5)), "16 tokens", "output"),
    "no softcap": (faulty(params=lambda p: p._replace(softcap=0.0)), "softcap", "output"),
    "never skips": (faulty(params=lambda p: p._replace(skip_threshold=None)), "skip-softmax", "output"),
    "skips too much": (faulty(params=lambda p: p._replace(skip_threshold=0.4)), "skip-softmax", "output"),
    "no key mask": (faulty(lambda run, q, k, v, mask: run(q, k, v, None)), "key mask", "output"),
    "strides": (faulty(ignores_strides), "strided", "output"),
    "head order": (faulty(interleaves_kv_heads), "one row", "output"),
    "one key in 300": (faulty(loses_late_keys), "more keys than rows", "output"),
    "overwritten input": (faulty(overwrites_q), "16 tokens", "input"),
    "the blocks' own LSE": (faulty(backward=uses_its_own_lse), "full", "dq"),
}


@pytest.mark.parametrize(("backend", "case_name", "subject"), FAULTS.values(), ids=FAULTS)
def test_suite_catches_a_fault_in_bf16(backend, case_name, subject):
    case = next(case for case in cases_for(backend.capabilities, "cpu", None) if case.name == case_name)
    assert case.dtype == torch.bfloat16
    found = faults(backend, backend.capabilities, case, torch.device("cpu"))
    assert any(fault.startswith(subject) for fault in found), found


def test_the_8_bit_cases_notice_a_mean_that_is_left_in(monkeypatch):
    device = torch.device("cpu")
    (format, case), *_ = eight_bits.cases_for(REFERENCE.capabilities, device)
    assert all(finding.passed for finding in eight_bits.check("reference", format, case, device))
    monkeypatch.setattr(plain, "LEAST_STANDARD_ERRORS", math.inf)
    assert not any(finding.passed for finding in eight_bits.check("reference", format, case, device))


def crashes(*_):
    raise RuntimeError("no nvcc")


def uninstalled(_):
    raise ImportError("No module named 'fast'")


@pytest.mark.parametrize(
    ("backend", "argv", "status", "says"),
    [
        (REFERENCE, [], 0, "passed 4 cases"),
        (FAULTS["LSE in base 2"][0], [], 1, "LSE: error"),
        (replace(REFERENCE, kernel=crashes), [], 1, "RuntimeError: no nvcc"),
        (
            replace(REFERENCE, probe=uninstalled, install="pip install fast[all]"),
            [],
            0,
            "pip install fast[all]",
        ),
        (replace(REFERENCE, probe=uninstalled), ["--backend", "reference"], 1, "No module named 'fast'"),
    ],
)
def test_doctor_verdict(monkeypatch, capsys, backend, argv, status, says):
    monkeypatch.setattr(doctor, "ALL_BACKENDS", (backend,))
    monkeypatch.setattr(machine, "cases_for", lambda *arguments: cases_for(*arguments)[2:3])
    assert doctor.main(argv) == status
    assert says in capsys.readouterr().out


def test_support_table_in_the_docs_is_current(capsys):
    assert doctor.main(["--markdown"]) == 0
    page = (Path(__file__).parents[2] / "docs" / "backends.md").read_text()
    assert f"\n\n{capsys.readouterr().out}\n" in page, "paste in `python -m sp_attn.doctor --markdown`"
