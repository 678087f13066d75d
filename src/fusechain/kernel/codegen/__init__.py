"""Sections and their tilings into Triton source."""
