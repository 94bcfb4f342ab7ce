"""The Simple Recurrent Unit (Lei et al., 2018).

Arguments, defaults, initial distributions and state dicts are those of the `sru` package 2.6.
The checkpoints of its 3.0 branch load too.
"""

import copy
import inspect
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fxcast.errors import warn
from fxcast.ops import packed_sequence
from fxcast.ops.sru_scan import sru
from fxcast.torch_internals import nn_modules


# `symbolic_trace` knows no shapes, nor whether `c0` will be None, so it calls this at run time.
@torch.fx.wrap
def _first_cell(
    input: Tensor, c0: Tensor | None, like: Tensor, input_size: int, size: int, layers: int | None
) -> Tensor:
    """Check the arguments of a stack of `layers`, or of one cell, and fill in a missing state."""
    if input.dim() != 3 and (layers is not None or input.dim() != 2):
        one_step = ", or [batch, input_size]" if layers is None else ""
        raise ValueError(
            f"SRU: expected an input of [steps, batch, input_size]{one_step}, got "
            f"{input.dim()} dimensions"
        )
    if input_size and input.shape[-1] != input_size:
        raise RuntimeError(
            f"input.size(-1) must be equal to input_size. Expected {input_size}, "
            f"got {input.shape[-1]}"
        )
    shape = (input.shape[-2], size) if layers is None else (layers, input.shape[-2], size)
    if c0 is None:
        return like.new_zeros(shape)
    if not isinstance(c0, Tensor):
        raise TypeError(
            f"SRU: c0 is one tensor of shape {list(shape)}, got a {type(c0).__name__}. Unlike an "
            "LSTM, an SRU has no hidden state beside its cell"
        )
    if c0.shape != shape:
        error = RuntimeError if c0.dim() == len(shape) else ValueError
        raise error(f"SRU: expected c0 of shape {list(shape)}, got {list(c0.shape)}")
    return c0


def _describe(module: nn.Module) -> str:
    """The sizes, and each plain argument that differs from its default."""
    cls = SRU if isinstance(module, SRU) else SRUCell
    parts = [str(module.input_size), str(module.hidden_size)]
    for name, parameter in list(inspect.signature(cls).parameters.items())[2:]:
        value = getattr(module, name, None)
        if isinstance(value, int | float) and value != parameter.default:
            parts.append(f"{name}={value}")
    return ", ".join(parts)


def _names_in_version_3(cell: "SRUCell") -> dict[str, str]:
    """The 3.0 branch computes the gates with `nn.Linear`s, whose weights are ours transposed."""
    if cell.weight_proj is None:
        return {"transform_module.weight": "weight"}
    return {"transform_module.0.weight": "weight_proj", "transform_module.1.weight": "weight"}


def _read_version_3(cell: "SRUCell", state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Give the entries of a 3.0 checkpoint our names. Any that fit no parameter keep theirs."""
    theirs = f"{prefix}transform_module."
    if not (found := [key.removeprefix(prefix) for key in state if key.startswith(theirs)]):
        return
    if cell.custom_m is not None:
        names = {name: name.replace("transform_module", "custom_m", 1) for name in found}
    elif set(found) != set(names := _names_in_version_3(cell)):
        errors = rest[-1]
        errors.append(
            f"{prefix}transform_module has {[x.partition('.')[2] for x in found]}, which do not "
            f"fit a cell with a projection of size {cell.projection_size}. Build the SRU with the "
            "checkpoint's projection_size, or with its transform_module as custom_m"
        )
        return
    for old, new in names.items():
        if prefix + new not in state:
            value = state.pop(prefix + old)
            state[prefix + new] = value.t().contiguous() if cell.custom_m is None else value


class SRUCell(nn.Module):
    """One SRU layer, over a whole sequence.

    Args:
        input_size: features in each step of the input.
        hidden_size: features in the state of each direction.
        dropout: dropout on the cell's share of the output, with one mask for all steps.
        rnn_dropout: dropout on the input of the gates, with one mask for all steps.
        bidirectional: add a second direction, which runs from the last step.
        n_proj: if below both sizes and not 0, factor the weight through this many features.
        use_tanh: apply tanh to the cell before it reaches the output.
        highway_bias: the initial bias of the reset gate.
        has_skip_term: mix the input into the output.
        layer_norm: normalise the input of the gates, or the output with `normalize_after`.
        rescale: scale the skip term so that the output starts with the input's variance.
        v1: keep the gates independent of the cell, as in the first version of the paper.
        custom_m: a module that computes the gates in place of the weight. It may also return a
            term for each step, which is added to `weight_c`.
        amp_recurrence_fp16: where the gates are half, return a half output too.
        weight_c_init: draw `weight_c` uniformly from within this bound.
    """

    scale_x: Tensor

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        dropout: float = 0.0,
        rnn_dropout: float = 0.0,
        bidirectional: bool = False,
        n_proj: int = 0,
        use_tanh: bool = False,
        highway_bias: float = 0.0,
        has_skip_term: bool = True,
        layer_norm: bool = False,
        rescale: bool = True,
        v1: bool = False,
        custom_m: nn.Module | None = None,
        amp_recurrence_fp16: bool = False,
        normalize_after: bool = False,
        weight_c_init: float | None = None,
    ) -> None:
        super().__init__()
        if input_size < 1 or hidden_size < 1:
            raise ValueError(
                f"SRU: input_size and hidden_size must be positive, got {input_size} and "
                f"{hidden_size}"
            )
        for name, probability in (("dropout", dropout), ("rnn_dropout", rnn_dropout)):
            if not 0 <= probability < 1:
                raise ValueError(f"SRU: {name} must be at least 0 and below 1, got {probability}")
        self.input_size, self.hidden_size = input_size, hidden_size
        self.dropout, self.rnn_dropout = float(dropout), float(rnn_dropout)
        self.bidirectional = bool(bidirectional)
        self.use_tanh = bool(use_tanh)
        self.highway_bias = highway_bias
        self.has_skip_term = bool(has_skip_term)
        self.rescale = rescale
        self.v1 = v1
        self.amp_recurrence_fp16 = bool(amp_recurrence_fp16)
        self.normalize_after = normalize_after
        self.weight_c_init = weight_c_init
        self.output_size = size = hidden_size * (2 if bidirectional else 1)
        self.projection_size = n_proj if 0 < n_proj < min(input_size, size) else 0
        # An input of another size cannot be the skip term, so a fourth gate stands in for it.
        self.num_matrices = 4 if has_skip_term and input_size != size else 3

        self.custom_m = custom_m
        if custom_m is None:
            inner = self.projection_size
            self.weight_proj = nn.Parameter(torch.empty(input_size, inner)) if inner else None
            self.weight = nn.Parameter(torch.empty(inner or input_size, size * self.num_matrices))
        self.weight_c = nn.Parameter(torch.empty(2 * size), requires_grad=not v1)
        self.bias = nn.Parameter(torch.empty(2 * size))
        self.register_buffer("scale_x", torch.empty(1))
        normalized = size if normalize_after else input_size
        self.layer_norm = nn.LayerNorm(normalized) if layer_norm else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        scales_skip = self.rescale and self.has_skip_term
        skip_scale = math.sqrt(1 + 2 * math.exp(self.highway_bias)) if scales_skip else 1.0
        self.scale_x.fill_(skip_scale)
        self.bias[: self.output_size] = 0
        self.bias[self.output_size :] = self.highway_bias
        if self.custom_m is None:
            self._reset_weights(skip_scale)
        elif callable(reset := getattr(self.custom_m, "reset_parameters", None)):
            reset()
        else:
            warn(f"SRU: {type(self.custom_m).__name__} has no reset_parameters(); left as it is")
        if self.v1:
            self.weight_c.zero_()
        else:
            bound = math.sqrt(3 / 2) if self.weight_c_init is None else self.weight_c_init
            self.weight_c.uniform_(-bound, bound)

    def _reset_weights(self, skip_scale: float) -> None:
        """Give each gate unit variance, of which the cell supplies half where it has a say."""
        for weight in (self.weight, self.weight_proj):
            if weight is not None:
                bound = math.sqrt(3 / weight.shape[0])
                weight.uniform_(-bound, bound)
        from_input = 1.0 if self.v1 else math.sqrt(1 / 2)
        gains = [math.sqrt(1 - self.dropout), from_input, from_input, skip_scale]
        common = math.sqrt(1 - self.rnn_dropout) * (1.0 if self.layer_norm is None else 0.1)
        for gate in range(self.num_matrices):
            self.weight[:, gate :: self.num_matrices] *= common * gains[gate]

    def forward(
        self, input: Tensor, c0: Tensor | None = None, mask_pad: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, `[steps, batch, output_size]`, and the last cell.

        `input` is `[steps, batch, input_size]`, or `[batch, input_size]` for one step. `c0` is
        `[batch, output_size]`. `mask_pad`, `[steps, batch]`, is set at the steps to pass over.
        """
        input_size = self.input_size if self.custom_m is None else 0
        cell = _first_cell(input, c0, self.bias, input_size, self.output_size, None)
        features = input
        if self.layer_norm is not None and not self.normalize_after:
            features = self.layer_norm(features)
        if self.training and self.rnn_dropout:
            features = features * self._mask(input, input.size(-1), self.rnn_dropout)
        drops = self.training and self.dropout > 0
        dropout_mask = self._mask(input, self.output_size, self.dropout) if drops else None
        gates, weight_c = self._gates(features)
        hidden, cell = sru(
            gates,
            input,
            weight_c,
            self.bias,
            cell,
            self.scale_x if self.rescale else None,
            dropout_mask,
            mask_pad,
            self.hidden_size,
            self.bidirectional,
            self.has_skip_term,
            self.use_tanh,
            self.amp_recurrence_fp16,
        )
        if self.layer_norm is not None and self.normalize_after:
            hidden = self.layer_norm(hidden)
        return hidden, cell

    def _gates(self, features: Tensor) -> tuple[Tensor, Tensor]:
        if self.custom_m is None:
            if self.weight_proj is not None:
                features = features @ self.weight_proj
            return features @ self.weight, self.weight_c
        result = self.custom_m(features)
        if not isinstance(result, tuple | list):
            return result, self.weight_c
        if len(result) != 2:
            raise ValueError(f"SRU: custom_m must return a tensor or a pair, got {len(result)}")
        return result[0], result[1] + self.weight_c

    def _mask(self, input: Tensor, size: int, probability: float) -> Tensor:
        kept = 1 - probability
        return self.bias.new_empty((input.size(-2), size)).bernoulli_(kept) / kept

    def _load_from_state_dict(self, *args: Any) -> None:  # type: ignore[override]
        _read_version_3(self, *args)
        nn_modules.load_own_state(self, *args)

    def extra_repr(self) -> str:
        return _describe(self)


class SRU(nn.Module):
    """A stack of `SRUCell`s, which documents the arguments that are not listed here.

    Args:
        num_layers: how many cells to stack. The last has no `dropout`.
        projection_size: each cell's `n_proj`.
        nn_rnn_compatible_return: return the last cells as `nn.GRU` returns its state,
            `[num_layers * directions, batch, hidden_size]`.
        custom_m: a list with a module for each layer, or one module to be copied for each.
        proj_input_to_hidden_first: bring the input to the output's size with a linear layer.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 2,
        dropout: float = 0.0,
        rnn_dropout: float = 0.0,
        bidirectional: bool = False,
        projection_size: int = 0,
        use_tanh: bool = False,
        layer_norm: bool = False,
        highway_bias: float = 0.0,
        has_skip_term: bool = True,
        rescale: bool = False,
        v1: bool = False,
        nn_rnn_compatible_return: bool = False,
        custom_m: nn.Module | Sequence[nn.Module] | None = None,
        proj_input_to_hidden_first: bool = False,
        amp_recurrence_fp16: bool = False,
        normalize_after: bool = False,
        weight_c_init: float | None = None,
    ) -> None:
        super().__init__()
        if num_layers < 1:
            raise ValueError(f"SRU: num_layers must be positive, got {num_layers}")
        if isinstance(custom_m, nn.ModuleList):
            custom_m = list(custom_m)
        if isinstance(custom_m, Sequence) and len(custom_m) < num_layers:
            raise ValueError(f"SRU: custom_m has {len(custom_m)} modules for {num_layers} layers")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.dropout, self.rnn_dropout = dropout, rnn_dropout
        self.bidirectional = bidirectional
        self.projection_size = projection_size
        self.has_skip_term = has_skip_term
        self.nn_rnn_compatible_return = nn_rnn_compatible_return
        self.num_directions = 2 if bidirectional else 1
        self.output_size = size = hidden_size * self.num_directions

        projects = proj_input_to_hidden_first and input_size != size
        self.input_to_hidden = nn.Linear(input_size, size, bias=False) if projects else None
        self.rnn_lst = nn.ModuleList(
            SRUCell(
                size if layer or projects else input_size,
                hidden_size,
                dropout=dropout if layer < num_layers - 1 else 0.0,
                rnn_dropout=rnn_dropout,
                bidirectional=bidirectional,
                n_proj=projection_size,
                use_tanh=use_tanh,
                highway_bias=highway_bias,
                has_skip_term=has_skip_term,
                layer_norm=layer_norm,
                rescale=rescale,
                v1=v1,
                custom_m=(
                    custom_m[layer] if isinstance(custom_m, Sequence) else copy.deepcopy(custom_m)
                ),
                amp_recurrence_fp16=amp_recurrence_fp16,
                normalize_after=normalize_after,
                weight_c_init=weight_c_init,
            )
            for layer in range(num_layers)
        )

    def reset_parameters(self) -> None:
        for module in (*self.rnn_lst, self.input_to_hidden):
            if isinstance(module, SRUCell | nn.Linear):
                module.reset_parameters()

    def forward(
        self,
        input: Tensor | PackedSequence,
        c0: Tensor | None = None,
        mask_pad: Tensor | None = None,
    ) -> tuple[Any, Tensor]:
        """Return the last layer's output, packed if `input` is, and every layer's last cell.

        `input` is `[steps, batch, input_size]`. `c0` is `[num_layers, batch, output_size]`.
        `mask_pad`, `[steps, batch]`, is set at the steps to pass over; packed input has its own.
        """
        if not isinstance(input, PackedSequence):
            return self._run_layers(input, c0, mask_pad)
        padded, mask_pad, index = packed_sequence.spread(input)
        hidden, cells = self._run_layers(padded, c0, mask_pad)
        return packed_sequence.with_data(input, hidden[index]), cells

    def _run_layers(
        self, hidden: Tensor, c0: Tensor | None, mask_pad: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        like = cast(SRUCell, self.rnn_lst[0]).bias
        first = _first_cell(hidden, c0, like, 0, self.output_size, self.num_layers)
        if self.input_to_hidden is not None:
            hidden = self.input_to_hidden(hidden)
        last = []
        for layer, module in enumerate(self.rnn_lst):
            hidden, cell = module(hidden, first[layer], mask_pad)
            last.append(cell)
        cells = torch.stack(last)
        if self.nn_rnn_compatible_return:
            by_direction = cells.unflatten(2, (self.num_directions, self.hidden_size))
            cells = by_direction.transpose(1, 2).flatten(0, 1).contiguous()
        return hidden, cells

    def extra_repr(self) -> str:
        return _describe(self)
