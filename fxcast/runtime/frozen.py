"""A weight that is float32 to the program, and of which only the half copy exists.

A half parameter would show its dtype to code that asks, and could not lie in panels. This one
gives its copy to the passes' casts. Any other op gets float32 values, so every path still works.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from fxcast import formats
from fxcast.formats import PLAIN, Flat, Key, Panels
from fxcast.kernels.cpu import native
from fxcast.ops import linear
from fxcast.torch_internals import aten, exporting, python_dispatch, regions
from fxcast.torch_internals.python_dispatch import Op

NO_TRAINING = (
    "this model was frozen by fxcast.freeze, and cannot be trained: its float32 weights are gone. "
    "Load its state_dict() into a fresh model, and train that"
)
NO_TORCHSCRIPT = (
    "TorchScript, which torch.onnx.export(dynamo=False) uses too, cannot hold a weight that "
    "fxcast.freeze has frozen. Use fxcast.export(model, args), with kernels=False for ONNX, or "
    "load the model's state_dict() into a fresh one"
)
_ops = torch.ops.aten


@regions.with_untraced_methods  # Or Dynamo would compile them where it has skipped their caller.
class FrozenWeight(python_dispatch.Wrapper):
    """A whole weight, or a view of one."""

    rounded: Tensor
    """Of the whole weight. It is plain on a device that its format does not serve."""
    key: Key
    whole_shape: tuple[int, ...]

    def __new__(
        cls, rounded: Tensor, key: Key, whole_shape: Sequence[int], view: Any = None
    ) -> "FrozenWeight":
        """`view` is a shape, strides and an offset."""
        layout = view or (whole_shape, _whole_strides(rounded, whole_shape), 0)
        self = cls.of_layout(*layout, like=rounded)  # type: ignore[call-arg, misc]
        self.rounded, self.key, self.whole_shape = rounded, key, tuple(whole_shape)
        self.notes = key, self.whole_shape, layout[2]
        return self

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def of(cls, values: Tensor, dtype: torch.dtype, key: Key) -> "FrozenWeight":
        return cls(_packed(values.detach(), dtype, key), key, values.shape)

    @property
    def view_layout(self) -> tuple[Any, ...]:
        return tuple(self.shape), self.stride(), self.storage_offset()

    @property
    def is_whole(self) -> bool:
        strides = _whole_strides(self.rounded, self.whole_shape)
        return self.view_layout == (self.whole_shape, strides, 0)

    def half_values(self) -> Tensor:
        """A plain half tensor, which may share memory with the copy."""
        return self._view_of(unpacked(self.rounded, self.key, self.whole_shape))

    def float_values(self) -> Tensor:
        if self.numel() <= self.rounded.numel():
            return self.half_values().float()
        return self._view_of(widened(self.rounded, self.key, self.whole_shape))  # It is expanded.

    def _view_of(self, whole: Tensor) -> Tensor:
        shape, strides, offset = self.view_layout
        if self.is_whole:
            return whole
        return whole.as_strided(shape, strides, whole.storage_offset() + offset)

    def copy_in(self, dtype: torch.dtype, key: Key) -> Tensor:
        """The copy itself; or a passing one, for a reader that needs another format."""
        is_plain = self.rounded.dim() == len(self.whole_shape)
        takes_plain = key[0] in (PLAIN.name, Flat.name) or not self.rounded.is_cpu
        fits = is_plain if takes_plain else key == self.key
        if fits and dtype == self.rounded.dtype and self.is_whole:
            return self.rounded
        return _packed(self.half_values(), dtype, key)

    def store(self, whole: Tensor) -> None:
        check_range(whole, self.rounded.dtype)
        self.rounded.copy_(_packed(whole, self.rounded.dtype, self.key))
        # Below autograd, a write would not stop a backward that has saved the copy.
        torch.autograd.graph.increment_version(self.rounded)

    @classmethod
    def __torch_dispatch__(cls, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if exporting.is_called_by_jit_trace():
            raise RuntimeError(NO_TORCHSCRIPT)
        kwargs = kwargs or {}
        if (handler := _HANDLERS.get(op)) and (result := handler(*args, **kwargs)) is not None:
            return result
        if python_dispatch.is_composite(op):
            is_traced = any(_is_traced(x) for x in _frozen_in((args, kwargs)))
            return python_dispatch.open_composite(op, args, kwargs, is_traced)
        if op.is_view and isinstance(args[0], cls) and op is not _ops.view.dtype:
            return _view(op, *args, **kwargs)
        if written := _frozen_in(python_dispatch.written_arguments(op, args, kwargs)):
            return _write(op, written, args, kwargs)
        if (place := 0 if reads_no_values(op) else source_position(op)) is not None:
            args = [*args[:place], _replaced(args[place], stand_in), *args[place + 1 :]]
        args, kwargs = _replaced((args, kwargs), cls.float_values)
        return op(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["rounded"], self.notes

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], notes: Any, shape: Any, strides: Any) -> Any:
        key, whole_shape, offset = notes
        return FrozenWeight(inner["rounded"], key, whole_shape, (shape, strides, offset))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """No packed layout is stored, since it belongs to the machine and to this release."""
        if not self.is_whole:
            return self.float_values().__reduce_ex__(protocol)
        return load, (self.half_values(), self.key, isinstance(self, nn.Parameter))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        rebuild, parts = _as_it_lies(self)
        return rebuild(*copy.deepcopy(parts, memo))

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        values = self.rounded if _is_traced(self) else self.half_values()
        return f"FrozenWeight({values!r})"

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self.requires_grad_(requires_grad)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:  # type: ignore[override]
        if requires_grad:
            raise RuntimeError(NO_TRAINING)
        return self

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """It gets other memory, as a plain weight does: the old data may be put back later."""
        has_own_dtype = values.dtype in (self.dtype, self.rounded.dtype)  # As in its state dict.
        if not has_own_dtype or (values.shape, values.device) != (self.shape, self.device):
            raise RuntimeError(
                "a frozen weight keeps its shape, dtype and device when its data is set. Load "
                "values with copy_(), convert the model with model.to(...), or give its layer a "
                "new nn.Parameter"
            )
        if isinstance(values, FrozenWeight) and _placement(values) == _placement(self):
            self.rounded = values.rounded
            return
        with torch.inference_mode(False):
            new = FrozenWeight(self.rounded.clone(), self.key, self.whole_shape, self.view_layout)
            self.rounded = new.copy_(values.detach()).rounded  # type: ignore[attr-defined]

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError("a frozen weight has no float32 memory to share. Allow a copy")
        return self.float_values().__dlpack__(**options)

    def numpy(self, *, force: bool = False) -> Any:
        return self.float_values().numpy(force=force)

    def tolist(self) -> Any:
        return self.half_values().tolist()

    def share_memory_(self) -> Tensor:
        self.rounded.share_memory_()
        return self

    def is_shared(self) -> bool:
        return self.rounded.is_shared()


def as_parameter(weight: Tensor) -> nn.Parameter:
    return nn.Parameter(weight, requires_grad=False)


def _rebuilt(is_parameter: bool, *parts: Any) -> Tensor:
    return as_parameter(FrozenWeight(*parts)) if is_parameter else FrozenWeight(*parts)


def _as_it_lies(weight: FrozenWeight) -> tuple[Callable[..., Tensor], tuple[Any, ...]]:
    parts = weight.rounded, weight.key, weight.whole_shape, weight.view_layout
    return _rebuilt, (isinstance(weight, nn.Parameter), *parts)


# Another process then shares the copy's memory, as it does a plain weight's.
ForkingPickler.register(FrozenWeight, _as_it_lies)


def load(values: Tensor, key: Key, is_parameter: bool) -> Tensor:
    """What a pickle calls. It packs for the kernels of this machine."""
    format, dtype = formats.named(key), values.dtype
    if not (format.is_private or native.outruns_torch(dtype)):
        key = PLAIN.key
    elif isinstance(format, Panels):
        key = native.weight_format(dtype, format.side, format.gates).key
    weight = FrozenWeight.of(values, dtype, key)
    return as_parameter(weight) if is_parameter else weight


def check_range(values: Tensor, dtype: torch.dtype) -> None:
    if not _is_traced(values.detach()) and largest(values).to(dtype).isinf():
        raise RuntimeError(
            f"a value is outside the range of {dtype}, in which this weight is frozen. Put the "
            "values into a fresh model, and freeze that"
        )


def largest(values: Tensor) -> Tensor:
    """The greatest finite magnitude."""
    if values.is_meta or not values.numel():
        return torch.zeros(())
    peak = torch.stack(values.aminmax()).abs().max()
    return peak if peak.isfinite() else largest(values.nan_to_num(0.0, 0.0, 0.0))


def stand_in(weight: Tensor) -> Tensor:
    """For an op that takes a weight beside its copy, and in inference reads only its shape."""
    return torch.zeros((), device=weight.device, dtype=torch.float32).expand(weight.shape)


def reads_no_values(op: object) -> bool:
    name = aten.operator_name(op) or ""
    return name.startswith("aten::new_") or (name.startswith("aten::") and name.endswith("_like"))


@functools.cache
def source_position(op: object) -> int | None:
    """Where one of fxcast's ops takes the weights whose copies it is given too."""
    schema = aten.operator_schema(op)
    names = [x.name for x in schema.arguments] if schema and "fxcast::" in schema.name else []
    found = (index for index, name in enumerate(names) if name in ("weight", "weights"))
    return next(found, None) if "rounded" in names else None


def unpacked(rounded: Tensor, key: Key, shape: Sequence[int]) -> Tensor:
    if rounded.dim() == len(shape):
        return rounded
    return formats.unpack(rounded, shape, getattr(formats.named(key), "gates", 1)).contiguous()


def widened(rounded: Tensor, key: Key, shape: Sequence[int]) -> Tensor:
    return unpacked(rounded, key, shape).float()


def rows(rounded: Tensor, key: Key, shape: Sequence[int], indices: Tensor) -> Tensor:
    """`F.embedding`, which widens only the rows that it takes."""
    format = formats.named(key)
    if isinstance(format, Panels) and not format.is_private and not formats.is_plain(rounded):
        return format.rows(rounded, shape, indices).float().contiguous()
    return torch.embedding(unpacked(rounded, key, shape), indices).float()


def gather(weights: Sequence[FrozenWeight], key: Key) -> None:
    """Move plain copies into the one buffer that their kernel reads."""
    plain = [weight.rounded for weight in weights]
    if len({x.untyped_storage() for x in plain}) > 1:
        with torch.inference_mode(False):
            together = formats.named(key).pack(plain, plain[0].dtype)
        for weight, rounded in zip(weights, together, strict=True):
            weight.rounded = rounded


def _packed(values: Tensor, dtype: torch.dtype, key: Key) -> Tensor:
    format = formats.named(key)
    return (format if format.serves(values) else PLAIN).pack([values], dtype)[0]


def _whole_strides(rounded: Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    return rounded.stride() if rounded.dim() == len(shape) else (shape[1], 1)


def _placement(weight: FrozenWeight) -> tuple[Any, ...]:
    """Equal for weights whose copies can stand for each other."""
    copy = weight.rounded
    return copy.dtype, copy.stride(), weight.key, weight.whole_shape, weight.view_layout


def _is_traced(tensor: Tensor) -> bool:
    return type(tensor.rounded if isinstance(tensor, FrozenWeight) else tensor) is not Tensor


def _replaced(nested: Any, replace: Callable[[FrozenWeight], Any]) -> Any:
    return map_aggregate(nested, lambda x: replace(x) if isinstance(x, FrozenWeight) else x)


def _frozen_in(nested: Any) -> list[FrozenWeight]:
    found: list[FrozenWeight] = []
    _replaced(nested, found.append)
    return found


def _view(op: Op, weight: FrozenWeight, *args: Any, **kwargs: Any) -> Any:
    """A view reads nothing: most are only transposed for a product, and some are written to."""

    def wrap(view: Tensor) -> FrozenWeight:
        layout = view.shape, view.stride(), view.storage_offset()
        return FrozenWeight(weight.rounded, weight.key, weight.whole_shape, layout)

    if op is _ops.detach.default:
        return wrap(weight)
    empty = torch.empty(weight.whole_shape, device="meta").as_strided(*weight.view_layout)
    views = op(empty, *args, **kwargs)
    return wrap(views) if isinstance(views, Tensor) else list(map(wrap, views))


def _write(op: Op, written: list[FrozenWeight], args: Any, kwargs: Any) -> Any:
    """The op writes to float32 values, which are then rounded into the copy."""
    if torch.Tag.inplace_view in op.tags:
        raise RuntimeError(f"{op} would change the shape or the memory of a frozen weight")
    wholes = {id(x.rounded): widened(x.rounded, x.key, x.whole_shape) for x in written}
    targets = {id(x): wholes[id(x.rounded)].as_strided(*x.view_layout) for x in written}
    args, kwargs = _replaced(
        (args, kwargs), lambda x: targets[id(x)] if id(x) in targets else x.float_values()
    )
    result = op(*args, **kwargs)
    for weight in written:
        weight.store(wholes[id(weight.rounded)])
    originals = {id(targets[id(x)]): x for x in written}
    return map_aggregate(result, lambda x: originals.get(id(x), x))


def _convert(weight: FrozenWeight, dtype: Any = None, **options: Any) -> Tensor:
    """A whole weight stays frozen on another device, and in no other dtype."""
    if dtype not in (None, torch.float32) or not weight.is_whole:
        return aten.to_copy(weight.half_values(), dtype=dtype or torch.float32, **options)
    half = weight.rounded.dtype
    return FrozenWeight.of(aten.to_copy(weight.half_values(), **options), half, weight.key)


def _look_up(weight: Any, indices: Tensor, *_: Any, **__: Any) -> Tensor | None:
    if isinstance(weight, FrozenWeight) and weight.is_whole and weight.dim() == 2:
        return rows(weight.rounded, weight.key, weight.whole_shape, indices)
    return None


def _multiply(left: Any, right: Any, bias: Any = None) -> Tensor | None:
    """The CPU's kernel reads the copy where it lies, and leaves the rest in float32."""
    if not isinstance(right, FrozenWeight) or _is_traced(right) or not right.is_cpu:
        return None
    if len(right.whole_shape) != 2 or formats.named(right.key).is_private:
        return None
    shape, strides, offset = right.view_layout
    is_repeated = left.dim() == len(shape) == 3 and strides[0] == 0 and len(left) == shape[0]
    if not (left.dim() == len(shape) == 2 or is_repeated) or left.shape[-1] != shape[-2]:
        return None
    others = [left] if bias is None else [left, bias]
    if not all(map(_is_ordinary, others)) or (bias is not None and bias.shape != shape[-1:]):
        return None
    whole = right.whole_shape, _whole_strides(right.rounded, right.whole_shape), 0
    if (shape[:-3:-1], strides[:-3:-1], offset) == whole:
        rounded = right.rounded
    elif (shape[-2:], strides[-2:], offset) == whole:
        rounded = formats.transposed(right.rounded)
    else:
        return None
    return linear.linear(left, left.new_zeros(()).expand(shape[:-3:-1]), bias, rounded)


def _is_ordinary(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return is_dense and tensor.is_cpu and tensor.dtype == torch.float32


_HANDLERS: dict[Op, Callable[..., Any]] = {
    aten.to_copy: _convert,
    _ops.embedding.default: _look_up,
    _ops.mm.default: _multiply,
    _ops.bmm.default: _multiply,
    _ops.addmm.default: lambda bias, *factors, **scales: (
        None if scales else _multiply(*factors, bias)  # type: ignore[call-arg]
    ),
}
"""One that returns None leaves the op to the general rules."""
