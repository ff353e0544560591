"""The training methods, by the name of the heads that each one trains."""

from collections.abc import Callable
from typing import NamedTuple

from forerun.models.heads.network import Heads
from forerun.training.methods import eagle3, medusa, mlp
from forerun.training.methods.material import InitialHeads, Material


class Method(NamedTuple):
    """How one kind of heads is initialized and trained."""

    start: Callable[[Material], InitialHeads] | None  # None if it can only continue from --init
    rate: float  # the peak learning rate, for states of size 1,024
    generation_share: float  # of a CPU's time. Smaller heads learn faster, and so want more text.
    # Puts the heads that --init names into the layout that is written.
    convert: Callable[[InitialHeads, Heads], InitialHeads] = lambda stored, network: stored
    learns_embeddings: bool = False
    # Its checkpoints are a model's, in any format, so they are copied as the network reads them.
    is_part_of_a_model: bool = False


METHODS = {
    "eagle": Method(None, 2.2e-4, 0.5),
    "eagle3": Method(eagle3.eagle3, 2.2e-4, 0.5, eagle3.to_speculators_layout),
    "medusa": Method(medusa.medusa, 1.2e-3, 0.7, medusa.without_backbone),
    "mlp_speculator": Method(mlp.mlp, 3e-4, 0.7, learns_embeddings=True),
    "mtp": Method(None, 2.2e-4, 0.5, is_part_of_a_model=True),
}
