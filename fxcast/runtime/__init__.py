"""Functions besides the casts that a transformed graph calls: what only a real tensor can decide."""
