"""The matrix methods."""

__all__: list[str] = []
