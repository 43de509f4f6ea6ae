"""L-BFGS for SciPy's users."""

__all__: list[str] = []
