"""The prefix cache's keys: a chain of hashes over a sequence's blocks."""

import hashlib
from array import array

from forerun.core.sequence import Sequence


def extend_hashes(sequence: Sequence, length: int, block_size: int) -> None:
    """Hashes each full block of the first `length` tokens. A hash covers all that comes before
    its block too, back to the sequence's namespace."""
    hashes = sequence.block_hashes
    for start in range(len(hashes) * block_size, length - block_size + 1, block_size):
        # Hashed again, so that no namespace can be chosen to equal a block's hash.
        previous = hashes[-1] if hashes else hashlib.sha256(sequence.namespace).digest()
        block = array("i", sequence.tokens[start : start + block_size]).tobytes()
        hashes.append(hashlib.sha256(previous + block).digest())
