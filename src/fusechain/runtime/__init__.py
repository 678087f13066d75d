"""`fuse` itself: plans that launch a call's kernel directly, and the bridges to the rest of PyTorch."""
