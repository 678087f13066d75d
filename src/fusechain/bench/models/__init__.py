"""Whole models with random weights: eager, patched by Liger, compiled block by block, and patched by fusechain."""
