"""What other libraries need in order to use fxcast."""
