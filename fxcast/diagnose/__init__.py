"""Run a model's graphs under a policy, to see what it does and what it breaks."""
