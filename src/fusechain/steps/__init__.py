"""The vocabulary. Importing a family registers its steps, and the PyTorch functions that decompose into them."""

from . import activations, complex_numbers, factories, images, indexing, losses, norms, picking, products, quantization  # noqa: F401
from .registry import DECOMPOSITIONS, Decomposition, gradients

__all__ = ["DECOMPOSITIONS", "Decomposition", "gradients"]
