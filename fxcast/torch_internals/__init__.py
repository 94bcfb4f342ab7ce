"""Every private API of torch that fxcast uses outside `capture`, and every patch, by subsystem."""
