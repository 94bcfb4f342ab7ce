"""The parts of `split_loops`. Each edits one loop, together with the graph around it."""
