"""A tiny model of every architecture in transformers and diffusers, patched and compared with eager PyTorch."""
