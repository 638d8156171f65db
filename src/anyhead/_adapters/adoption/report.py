"""Counts the calls of a program and its children, and prints them as it ends. It does not import torch.

Each process keeps a file of its counts up to date, since a data loader's worker ends without notice.
"""

import atexit
import json
import os
import shutil
import sys
import tempfile
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import BinaryIO

_HEADINGS = ("calls", "batch", "queries", "keys", "heads × size", "kernel")

Row = tuple[str, str, int, int, int]  # the last two of those columns, and then the lengths


class _Counts:
    def __init__(self) -> None:
        self._lock = Lock()
        self._file: BinaryIO | None = None
        self._rows: dict[Row, list[int]] = {}  # each one's place in the file, and its count

    def add(self, folder: str, row: Row) -> None:
        with self._lock, suppress(OSError):  # a child may outlive the report
            file = self._file = self._file or open(tempfile.mkstemp(dir=folder)[0], "wb", buffering=0)
            rest = b""
            if row not in self._rows:
                self._rows[row], rest = [file.seek(0, os.SEEK_END), 0], f" {json.dumps(row)}\n".encode()
            entry = self._rows[row]
            entry[1] += 1
            file.seek(entry[0])
            file.write(b"%15d%s" % (entry[1], rest))


_of_processes: defaultdict[int, _Counts] = defaultdict(_Counts)  # a fork must not write to its parent's file


def count(folder: str, row: Row) -> None:
    _of_processes[os.getpid()].add(folder, row)


def begin_report() -> str:
    """Gives the folder for the counts."""
    folder = tempfile.mkdtemp(prefix="anyhead-")
    atexit.register(_end, os.getpid(), Path(folder))
    return folder


def _end(owner: int, folder: Path) -> None:
    if os.getpid() != owner:
        return
    kinds = defaultdict(list)
    for line in (line for file in folder.iterdir() for line in file.read_bytes().split(b"\n")[:-1]):
        calls, row = line.split(maxsplit=1)
        heads, kernel, *lengths = json.loads(row)
        kinds[heads, kernel].append((int(calls), *lengths))
    shutil.rmtree(folder, ignore_errors=True)
    rows = []
    for kind, shapes in sorted(kinds.items()):
        counts, *lengths = zip(*shapes, strict=True)
        rows.append((f"{sum(counts):,}", *map(_range, lengths), *kind))
    print(_table([_HEADINGS, *rows]) if rows else "anyhead: no call reached attention", file=sys.stderr)


def _range(lengths: tuple[int, ...]) -> str:
    return " to ".join(map(str, dict.fromkeys((min(lengths), max(lengths)))))


def _table(rows: list[tuple[str, ...]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(("anyhead: the program's attention", *lines))
