"""Whether a weight in training will be read again before it changes.

A copy that is held through a backward lies beside the gradients, where autocast has freed its own.
That is no more than the next micro-batch needs anyway, but after the last it only raises the peak.
So each value of a weight is expected to be read in as many rounds as the one before it.
"""

from collections.abc import Hashable

from torch import Tensor

from fxcast.torch_internals import dispatcher, memory


def _round(weight: Tensor) -> Hashable:
    """Another once a backward has reached the weight, and while one recomputes a checkpoint."""
    grad = weight.grad
    return dispatcher.running_backward(), grad is not None and (id(grad), memory.version(grad))


class Demand:
    def __init__(self) -> None:
        self._round: Hashable = None
        self.rounds = self._expected = 0

    def outlasts_this_round(self, weight: Tensor) -> bool:
        """Counts a read of the weight. With nothing to go by, the answer is yes."""
        if (now := _round(weight)) != self._round:
            self._round, self.rounds = now, self.rounds + 1
        return self.rounds != self._expected

    def restart(self) -> None:
        """The weight has a new value."""
        if self.rounds:
            self._round, self.rounds, self._expected = None, 0, self.rounds
