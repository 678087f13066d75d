"""The chain: a small immutable graph of tensor values, with symbolic sizes and explicit stores."""
