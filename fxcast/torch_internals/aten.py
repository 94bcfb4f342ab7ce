"""torch's own ops: their names and schemas, and those with no public spelling."""

from collections.abc import Sequence

import torch

torch_functions = torch._C._VariableFunctions
pack_padded = torch._pack_padded_sequence
pad_packed = torch._pad_packed_sequence
to_copy = torch.ops.aten._to_copy.default
weight_norm = torch._weight_norm


def aten_names() -> set[str]:
    names = torch._C._dispatch_get_all_op_names()
    return {name[6:].partition(".")[0] for name in names if name.startswith("aten::")}


def has_operator(namespace: str, name: str) -> bool:
    return bool(torch._C._jit_get_schemas_for_operator(f"{namespace}::{name}"))


def operator_name(target: object) -> str | None:
    """`namespace::name` of anything under `torch.ops`, or made by `torch.library.custom_op`."""
    target = getattr(target, "_opoverload", target)
    if isinstance(target, torch._ops.OpOverload):
        return target._schema.name
    if isinstance(target, torch._ops.OpOverloadPacket):
        return target._qualified_op_name
    return None


def operator_schema(target: object) -> torch.FunctionSchema | None:
    """The schema of an op under `torch.ops`, if it has just one."""
    if isinstance(target, torch._ops.OpOverloadPacket) and target.overloads() == ["default"]:
        target = target.default
    return target._schema if isinstance(target, torch._ops.OpOverload) else None


def changes_layout(name: str) -> bool:
    """Whether the op of this name, such as `t_`, changes its operand's shape or memory."""
    packet = getattr(torch.ops.aten, name, None) if has_operator("aten", name) else None
    return packet is not None and any(
        torch.Tag.inplace_view in getattr(packet, x).tags for x in packet.overloads()
    )


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def onednn_supports(dtype: torch.dtype) -> bool:
    """Whether torch hands CPU products of a half dtype to oneDNN on this machine."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def reshape_temporary(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """No copy, and to autograd no view either, so that `detach_` works on the result."""
    return torch.ops.aten._unsafe_view(tensor, shape)


def copy_all(destinations: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """On CUDA this is one launch, if the tensors are dense and each list has one dtype."""
    if destinations:
        torch._foreach_copy_(list(destinations), list(sources))


def multiply_all(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> Sequence[torch.Tensor]:
    """On CUDA this is one launch, also under Inductor, where it fuses with nothing else."""
    return torch._foreach_mul(list(tensors), factor)
