"""search.json: what the folder's latest search chose."""

import msgspec


class SearchRecord(msgspec.Struct):
    winner: int | None
    """A row's number. `None` if nothing fits, or if there was no budget."""
    budget: list[str] = []
