"""How long the server waits for a client that sends or reads slowly."""

LEAST_BYTES_A_SECOND = 16 * 1024


class TimeAllowance:
    """Seconds left to wait for a transfer. Waiting spends them and each byte earns some back, so
    a transfer ends if it stalls for `timeout`, or stays below the least rate for long."""

    def __init__(self, timeout: float) -> None:
        self.seconds = self._most = timeout

    def record(self, waited: float, moved_bytes: int) -> None:
        self.seconds = min(self._most, self.seconds - waited + moved_bytes / LEAST_BYTES_A_SECOND)
