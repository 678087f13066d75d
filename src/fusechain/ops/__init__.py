"""The named operations. Each is its formula in plain PyTorch, under `fuse`."""
