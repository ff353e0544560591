"""The methods, by the names that their checkpoints are recognised under."""

from collections.abc import Callable
from typing import NamedTuple

from forerun.training.methods.eagle3 import eagle3
from forerun.training.methods.material import InitialHeads, Material
from forerun.training.methods.medusa import medusa
from forerun.training.methods.mlp import mlp


class Method(NamedTuple):
    start: Callable[[Material], InitialHeads]
    rate: float  # the peak learning rate, for states of size 1,024
    writing_share: float  # of a CPU's time. Smaller heads learn faster, and so want more text.


METHODS = {
    "eagle3": Method(eagle3, 2.2e-4, 0.5),
    "medusa": Method(medusa, 1.2e-3, 0.7),
    "mlp_speculator": Method(mlp, 3e-4, 0.7),
}
