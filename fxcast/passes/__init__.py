"""One pass or analysis a file. A pass is `def name(graph: Graph, context: Context) -> None`."""
