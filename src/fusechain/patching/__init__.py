"""Finding chains in a model: `capture` gets graphs from Dynamo, `cutting` divides them, and `backend` rebuilds them."""
