import pytest

from tests.launching import torchrun


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6, 8])
def test_suite_under_torchrun(ranks):
    result = torchrun(ranks, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "tests/distributed", timeout=900)
    assert result.returncode == 0, result.stdout[-8000:]
    assert result.stdout.count(" passed") == ranks
