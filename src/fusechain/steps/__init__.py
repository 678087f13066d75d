"""The vocabulary. Importing a family registers its steps and their PyTorch spellings."""

from . import activations, arithmetic, casts, complex_numbers, factories, indexing, quantization, reductions, views
from .step import SPELLINGS, STEPS, Spelling, Step

__all__ = [
    "SPELLINGS",
    "STEPS",
    "Spelling",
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
