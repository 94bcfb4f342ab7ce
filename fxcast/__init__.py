"""Mixed precision for torch.compile and FX."""
