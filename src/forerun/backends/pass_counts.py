"""The work that a program's last pass did, where its backend counts that."""

from typing import NamedTuple

from forerun.backends.backend import Program


class PassCounts(NamedTuple):
    """The work of one pass. All are zero on a backend that does not count."""

    barriers: int = 0  # the times that the threads waited for each other
    weight_bytes: int = 0  # of the matrices that were multiplied, so only of the chosen experts
    experts: int = 0  # that some row was sent to, over all layers


def last_pass_of(*programs: Program) -> PassCounts:
    """The sums over each program's last pass."""
    counts = (getattr(program, "last_pass", PassCounts()) for program in programs)
    return PassCounts(*map(sum, zip(*counts, strict=True)))
