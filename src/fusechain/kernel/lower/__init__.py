"""A chain's stores into loads, arithmetic and writes over axes, with no views left."""
