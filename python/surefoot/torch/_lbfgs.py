"""L-BFGS for PyTorch."""

__all__: list[str] = []
