"""The L-BFGS direction, for `surefoot.linalg`."""

__all__: list[str] = []
