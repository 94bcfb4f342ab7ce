"""An autograd graph that is recorded inside an op, and reads none of the caller's memory."""

import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxcast.cells.cell import Tensors
from fxcast.torch_internals import dispatcher


@dataclasses.dataclass(slots=True)
class _Saved:
    tensor: Tensor | None


@dataclasses.dataclass(slots=True)
class _Loan:
    """Where a saved tensor lies in one of the tensors that autograd gives to backward."""

    saved: _Saved
    index: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def _offset_in(whole: Tensor, part: Tensor) -> int | None:
    """Where `part` starts in `whole`, if it lies within it. The two share a storage."""
    first = int(part.storage_offset() - whole.storage_offset())
    last = first + sum((size - 1) * x for size, x in zip(part.shape, part.stride(), strict=True))
    return first if whole.is_contiguous() and 0 <= first <= last < whole.numel() else None


class Recording:
    def __init__(self, function: Callable[[Tensors], Tensors], operands: Tensors) -> None:
        saved: list[_Saved] = []

        # These hooks also hide the graph from the caller's, with which checkpointing would drop it.
        def pack(tensor: Tensor) -> _Saved:
            saved.append(_Saved(tensor.detach()))
            return saved[-1]

        hooks = torch.autograd.graph.saved_tensors_hooks(pack, lambda item: item.tensor)
        self._leaves = [operand.detach().requires_grad_() for operand in operands]
        with dispatcher.recording_gradients(), hooks:
            self._results = function(self._leaves)
        self.results = [result.detach() for result in self._results]
        self._loans: list[_Loan] = []
        self._by_storage: dict[torch.UntypedStorage, list[_Saved]] = {}
        for item in saved:
            assert item.tensor is not None
            self._by_storage.setdefault(item.tensor.untyped_storage(), []).append(item)

    def give_back(self, visible: Tensors) -> None:
        """Let go of what lies in `visible`. `gradients` must be given tensors of equal value."""
        for index, whole in enumerate(visible):
            for item in self._by_storage.get(whole.untyped_storage(), ()):
                part = item.tensor
                if part is not None and (offset := _offset_in(whole, part)) is not None:
                    self._loans.append(_Loan(item, index, part.shape, part.stride(), offset))
                    item.tensor = None

    def reads(self, tensor: Tensor) -> bool:
        items = self._by_storage.get(tensor.untyped_storage(), ())
        return any(item.tensor is not None for item in items)

    def gradients(
        self, visible: Tensors, grads: Tensors, wanted: Sequence[int], retain: bool
    ) -> Tensors:
        """The gradients of the operands at the `wanted` indices."""
        wholes = {
            index: visible[index].detach().contiguous() for index in {x.index for x in self._loans}
        }
        for loan in self._loans:
            whole = wholes[loan.index]
            offset = whole.storage_offset() + loan.offset
            loan.saved.tensor = whole.as_strided(loan.shape, loan.stride, offset)
        leaves = [self._leaves[index] for index in wanted]
        # A NaN is the caller's to find, and no failure of this route.
        with dispatcher.without_nan_check(), dispatcher.recording_gradients():
            return torch.autograd.grad(self._results, leaves, grads, retain_graph=retain)
