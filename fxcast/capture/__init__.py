"""Make Dynamo emit one length-free node for a recurrent module, for packing and for an SRU."""

from fxcast.capture.hooks import install

__all__ = ["install"]
