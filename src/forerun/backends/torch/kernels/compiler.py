"""Makes the fastest program that passes its checks."""

from collections.abc import Sequence
from weakref import WeakSet

import torch

from forerun.backends.torch.cache import TorchKvCache
from forerun.backends.torch.kernels import checks
from forerun.backends.torch.kernels.gumbel_max import gumbel_max
from forerun.backends.torch.kernels.program import KernelProgram
from forerun.backends.torch.program import Function
from forerun.backends.torch.weights import TorchWeights
from forerun.errors import first_line
from forerun.utils.log import logger

# The tile for this many rows serves best when one must serve all.
_ONE_TILE_ROWS = 16


class Compiler:
    """Builds, warms up and checks a `KernelProgram`.

    It raises whatever stops the kernels from working, for the backend to fall back on.
    """

    def __init__(self, device: torch.device, enforce_eager: bool) -> None:
        checks.check_gumbel_max(device)
        self.gumbel_max = gumbel_max
        self._keeps_bits = True
        self._tile_rows = 0
        self._programs: WeakSet[KernelProgram] = WeakSet()
        self.uses_graphs = device.type == "cuda" and not enforce_eager

    def compile(
        self,
        function: Function,
        weights: TorchWeights,
        cache: TorchKvCache | None,
        input_widths: Sequence[int],
        rehearsed: bool,
    ) -> KernelProgram:
        """A program that was `rehearsed` has been checked for its bits, which is not repeated:
        ranks must all make the same passes, whatever each would find."""
        program = KernelProgram(function, weights, cache, input_widths, self._tile_rows)
        self._programs.add(program)
        program.warm_up()
        checks.check_kernels(program)
        checks.check_replay(program)
        if not rehearsed:
            self._keep_bits(program)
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

    def release_graphs(self) -> None:
        self.uses_graphs = False
        for program in list(self._programs):
            program.drop_graphs()

    def _keep_bits(self, program: KernelProgram) -> None:
        """Falls back on one tile shape if a row's bits depend on the row count. Earlier programs
        can stay as they are, since they have shown the same bits with that tile as with any."""
        if checks.keeps_bits(program) or not self._keeps_bits:
            return
        if not program.tile_rows:
            program.tile_rows = _ONE_TILE_ROWS
            if checks.keeps_bits(program):
                self._tile_rows = _ONE_TILE_ROWS
                logger.warning(
                    "The kernels failed their check that the tile shape changes no result. All "
                    "products now use one shape, which keeps the tokens the same but slows prefill."
                )
                return
            program.tile_rows = 0
        self._keeps_bits = False
        logger.warning(
            "The kernels failed their check that the row count changes no result, so on this "
            "GPU drafts and batches may change the tokens."
        )
