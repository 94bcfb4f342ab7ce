"""`.ci/gpu`: everything that needs a GPU, in one unattended run."""
