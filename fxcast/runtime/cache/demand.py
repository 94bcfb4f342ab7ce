"""Whether a weight in training will be read again before it changes.

A copy that is held through a backward lies beside the gradients, where autocast has freed its own.
That is no more than the next micro-batch needs anyway, but after the last it only raises the peak.
So each value of a weight is expected to be read in as many rounds as the one before it. A round
may have many reads, as with `autograd.grad` or several forwards, and the copy goes at the last.
"""

import collections
from collections.abc import Hashable

from torch import Tensor

from fxcast.torch_internals import dispatcher, memory

_RECENT_VALUES = 16


def _round(weight: Tensor) -> Hashable:
    """Another once a backward has reached the weight, and while one recomputes a checkpoint."""
    grad = weight.grad
    return dispatcher.running_backward(), grad is not None and (id(grad), memory.version(grad))


class Demand:
    def __init__(self) -> None:
        self._round: Hashable = None
        self.rounds = self._expected = self._reads = 0
        # Sequences differ in length, and a copy that outlasts a long one would raise the peak.
        self._recent_last_reads = collections.deque[int](maxlen=_RECENT_VALUES)

    def outlasts_this_read(self, weight: Tensor) -> bool:
        """Counts a read of the weight. With nothing to go by, the answer is yes."""
        if (now := _round(weight)) != self._round:
            self._round, self.rounds, self._reads = now, self.rounds + 1, 0
        self._reads += 1
        return self.rounds != self._expected or self._reads < min(self._recent_last_reads)

    def restart(self) -> None:
        """The weight has a new value."""
        if self.rounds:
            self._recent_last_reads.append(self._reads)
            self._round, self.rounds, self._expected = None, 0, self.rounds
