"""The two errors of our own. Plain bad input is a `ValueError` or a `TypeError`."""


class UnsupportedError(NotImplementedError, ValueError):
    """A combination that cannot run. The message names the feature, what forbids it and what would work."""


class RankMismatchError(RuntimeError):
    """The ranks disagree about a call, one of them failed, or one never arrived."""
