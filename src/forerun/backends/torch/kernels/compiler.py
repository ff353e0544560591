"""Makes the fastest program that passes its checks."""

from collections.abc import Sequence

import torch

from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.kernels import checks
from forerun.backends.torch.kernels.gumbel_max import gumbel_max
from forerun.backends.torch.kernels.program import KernelProgram
from forerun.backends.torch.program import Function
from forerun.backends.torch.weights import TorchWeights
from forerun.errors import first_line
from forerun.utils.log import logger


class Compiler:
    """Builds, warms up and checks a `KernelProgram`.

    It raises whatever stops the kernels from working, for the backend to fall back on.
    """

    def __init__(self, device: torch.device, enforce_eager: bool) -> None:
        checks.check_gumbel_max(device)
        self.gumbel_max = gumbel_max
        self._keeps_bits = True
        self.uses_graphs = device.type == "cuda" and not enforce_eager

    def compile(
        self,
        function: Function,
        weights: TorchWeights,
        cache: TorchKvCache | None,
        input_widths: Sequence[int],
    ) -> KernelProgram:
        program = KernelProgram(function, weights, cache, input_widths)
        program.warm_up()
        checks.check_kernels(program)
        checks.check_replay(program)
        # It runs even after a failure, since ranks must all make the same passes.
        if not checks.keeps_bits(program) and self._keeps_bits:
            self._keeps_bits = False
            logger.warning(
                "The kernels failed their check that the row count changes no result, so on this "
                "GPU drafts and batches may change the tokens."
            )
        if self.uses_graphs and program.facts.waits:
            self.uses_graphs = False
            logger.info("CUDA graphs are off: they cannot hold n-gram tables or sparse attention.")
        if self.uses_graphs:
            try:
                checks.check_graphs(program)
            except Exception as error:
                program.drop_graphs()
                self.uses_graphs = False
                logger.warning(
                    "CUDA graphs failed their check (%s), so decoding is slower without them.",
                    first_line(error),
                )
        return program
