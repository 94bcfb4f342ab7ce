"""The memory behind a tensor."""

import operator

import torch

version = operator.attrgetter("_version")
"""A count of the writes to a tensor that torch knows of. An inference tensor has none."""


def borrow_memory(tensor: torch.Tensor) -> torch.UntypedStorage:
    """The memory of a dense tensor, as a storage that does not keep it alive."""
    return torch._C._construct_storage_from_data_pointer(  # type: ignore[return-value]
        tensor.data_ptr(), tensor.device, tensor.nbytes
    )


def storage_id(tensor: torch.Tensor) -> int | None:
    """Equal for tensors that share memory, real or fake."""
    has_memory = not torch.nn.parameter.is_lazy(tensor) and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if has_memory else None


def is_parameter_or_view(tensor: torch.Tensor) -> bool:
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def has_history(tensor: torch.Tensor) -> bool:
    try:
        return tensor.grad_fn is not None
    except RuntimeError:  # It is a view from under `no_grad`, and its base has been written.
        return False


def parameter_transposed_by(tensor: torch.Tensor) -> torch.Tensor | None:
    """The parameter whose `t()` would serve in the place of `tensor`, gradient included."""
    base = tensor._base
    if not isinstance(base, torch.nn.Parameter) or base.dim() != 2 or base.dtype != tensor.dtype:
        return None
    place = tensor.shape[::-1], tensor.stride()[::-1], tensor.storage_offset()
    is_cut_off = torch.is_grad_enabled() and base.requires_grad and not has_history(tensor)
    is_whole = place == (base.shape, base.stride(), base.storage_offset())
    return base if is_whole and not is_cut_off else None
