"""The study's results: CSV files that grow by a row at a time, so that a command can be resumed."""

import csv
from pathlib import Path

LOSSES = "drift-study-losses.csv"
ERRORS = "drift-study-errors.csv"


def read(path: Path) -> list[dict[str, str]]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def has(path: Path, key: dict[str, object]) -> bool:
    return any(all(row[name] == str(value) for name, value in key.items()) for row in read(path))


def append(path: Path, row: dict[str, object]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if file.tell() == 0:
            writer.writeheader()
        writer.writerow(row)
