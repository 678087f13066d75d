"""The vocabulary. Importing a family registers its steps and their PyTorch spellings."""

from . import activations, arithmetic, casts, complex_numbers, factories, indexing, quantization, reductions, views
from .step import DECOMPOSITIONS, STEPS, Decomposition, Step

__all__ = [
    "DECOMPOSITIONS",
    "STEPS",
    "Decomposition",
    "Step",
    "activations",
    "arithmetic",
    "casts",
    "complex_numbers",
    "factories",
    "indexing",
    "quantization",
    "reductions",
    "views",
]
