"""Fused calls on DTensors. Importing this imports `torch.distributed`."""
