"""Make Dynamo emit one length-free node for a recurrent module, for packing and for an SRU.

This package holds the only code that touches Dynamo's internals.
"""

from fxcast.capture.hooks import install

__all__ = ["install"]
