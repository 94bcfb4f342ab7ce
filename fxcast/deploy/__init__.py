"""Ways to ship a model with half weights."""
