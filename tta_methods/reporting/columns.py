"""Column names of tables."""

from collections.abc import Iterable, Mapping


def merge_columns(rows: Iterable[Mapping[str, object]]) -> list[str]:
    """Return the union of the keys of `rows`. A new key is inserted before its successor in its row."""
    columns: list[str] = []
    for row in rows:
        index = len(columns)
        for name in reversed(list(row)):
            if name not in columns:
                columns.insert(index, name)
            index = columns.index(name)
    return columns


def make_unique_titles(titles: Mapping[str, str], reserved: Iterable[str]) -> dict[str, str]:
    """Return `titles`, which maps domains to column titles, with no two titles rendered alike.

    A title that equals an earlier or a `reserved` one, ignoring repeated whitespace, gets its domain's index.
    """
    used, unique = set(reserved), {}
    for index, (domain, title) in enumerate(titles.items(), 1):
        unique[domain] = " ".join(title.split())
        while unique[domain] in used:
            unique[domain] += f" (domain {index})"
        used.add(unique[domain])
    return unique
