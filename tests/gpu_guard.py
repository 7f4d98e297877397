"""`pytest --require-gpu=fa3,triton`: a run that was meant for a GPU cannot pass by skipping, or by using the CPU."""

import re

import pytest

from sp_attn.backends.select import ALL_BACKENDS
from sp_attn.doctor import machine

# Any other reason for a skip fails the run.
ALLOWED_SKIPS = (
    # Another launch runs the test.
    r"written for .* ranks",
    r"needs several ranks",
    r"needs 4.3 GB of GPU memory for each rank",
    # The CPU job runs it.
    r".*the same on every device",
    # It is for a backend or a build that was not required, since those that were have been found.
    *(rf"{re.escape(backend.label)}: .*" for backend in ALL_BACKENDS),
    r"needs the \w+ backend",
    r"needs a GPU with TRT-LLM's kernels|needs FMHA v2 on a Hopper GPU|needs a Blackwell GPU",
    # It compares with another project's kernel.
    r"could not import 'fastvideo_kernel'.*",
)


def why_not_on_a_gpu(name):
    """None if a build of the backend runs on a GPU here."""
    reasons = []
    for build in ALL_BACKENDS:
        if build.name == name and "cuda" in build.capabilities.devices:
            try:
                if machine.locate(build).device.type == "cuda":
                    return None
                reasons.append("torch sees no GPU")
            except machine.UnavailableError as reason:
                reasons.append(f"{build.label}: {reason}")
    return "; ".join(reasons) or "no GPU backend has this name"


class GpuGuard:
    def __init__(self, backends):
        if missing := [f"\n  {name} ({reason})" for name in backends if (reason := why_not_on_a_gpu(name))]:
            raise pytest.UsageError(f"--require-gpu: these backends do not run on a GPU here:{''.join(missing)}")
        self.skips, self.passed = [], 0

    def pytest_collectreport(self, report):
        self.note_skip(report)

    def pytest_runtest_logreport(self, report):
        self.passed += report.passed and report.when == "call"
        self.note_skip(report)
        if report.failed:  # at once: the other ranks may now hang, and the summary never come
            print(f"\n{report.nodeid} failed:\n{report.longreprtext[-2000:]}", flush=True)

    def note_skip(self, report):
        if report.skipped and not hasattr(report, "wasxfail"):
            reason = report.longrepr[2].removeprefix("Skipped: ")
            if not any(re.fullmatch(allowed, reason, re.DOTALL) for allowed in ALLOWED_SKIPS):
                self.skips.append(f"{report.nodeid} was skipped: {reason}")

    def complaints(self):
        return self.skips + ([] if self.passed else ["no test passed"])

    def pytest_sessionfinish(self, session):
        if self.complaints() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for complaint in self.complaints():
            terminalreporter.line(f"--require-gpu: {complaint}", red=True)
