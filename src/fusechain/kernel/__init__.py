"""From a chain to a running kernel: lowering, scheduling, writing Triton, compiling and launching."""
