"""Modules built on fxcast's ops."""

from fxcast.nn.sru import SRU, SRUCell

__all__ = ["SRU", "SRUCell"]
