class UnsupportedError(NotImplementedError):
    """The function is valid PyTorch, but can't become one kernel."""
