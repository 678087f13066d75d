"""What users call to look at a function or a model: `explain`, `verify` and `prewarm`."""
