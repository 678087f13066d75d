"""A function into a chain, and a chain into its backward."""
