"""How the half copy of a weight is laid out, with one `WeightFormat` a file."""

from collections.abc import Sequence

from torch import Tensor

from fxcast.cells.layer import Layer
from fxcast.formats.flat import Flat
from fxcast.formats.pairs import Pairs
from fxcast.formats.panels import Panels
from fxcast.formats.plain import Key, WeightFormat

PLAIN = WeightFormat()
FORMATS = {format.name: format for format in (Flat, Panels, Pairs, WeightFormat)}
# An op is given a tensor and no more. The last format of each rank reads the others too.
_BY_RANK = {len(format.transposing): format for format in FORMATS.values()}


def named(key: Key) -> WeightFormat:
    return FORMATS[key[0]](*key[1:])


def of_rank(rank: int) -> type[WeightFormat]:
    """What reads the copy of a matrix, if that has `rank` dimensions."""
    return _BY_RANK.get(rank, WeightFormat)


def is_plain(copy: Tensor) -> bool:
    return copy.dim() == 2


def transposed(copy: Tensor) -> Tensor:
    return copy.t() if copy.dim() == 2 else copy.permute(of_rank(copy.dim()).transposing)


def unpack(copy: Tensor, shape: Sequence[int], gates: int = 1) -> Tensor:
    """The values of a copy in any format, in the `shape` of its weight."""
    return copy if copy.dim() == len(shape) else of_rank(copy.dim()).unpack(copy, shape, gates)


def unpacked(layer: Layer) -> Layer:
    if all(map(is_plain, layer.weights)):
        return layer
    weights = map(unpack, layer.weights, layer.weight_shapes(), layer.weight_gates())
    return layer._replace(weights=list(weights))
