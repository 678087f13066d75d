"""Compiling Triton source, and loading the result on a GPU."""
