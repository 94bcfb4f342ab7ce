"""How the half copy of a weight is laid out."""
