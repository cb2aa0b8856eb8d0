"""The columns of a CSV or Parquet table, as arrays."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

from lightning_rl.data.datasets.cells import Cells, decoded
from lightning_rl.data.datasets.columns import FLAGS, LABELS, VECTORS, Columns, listing, role_of
from lightning_rl.data.datasets.contents import Array, Contents
from lightning_rl.data.datasets.writing import Unusable

#: No row of a CSV file may be longer.
BLOCK_BYTES = 16 * 2**20
Named = tuple[str, pa.ChunkedArray]


def read_table(path: Path, columns: Columns) -> Contents:
    is_text = path.suffix.lower() not in (".parquet", ".pq")
    listed, numbers, commas = _read_csv(path) if is_text else (*_read_parquet(path, columns), False)
    header = [name for name, _ in listed]
    try:
        names = columns.assign(header)
    except Unusable:
        if is_text and 2 * sum(not re.search(r"[^\d\W]", name) for name in header) >= len(header):
            raise Unusable(
                f"its first row must name the columns, with no title above it, but holds {listing(header, 5)}"
            ) from None
        raise
    counts, by_name = Counter(header), dict(listed)
    if twice := [name for held in names.values() for name in held if counts[name] > 1]:
        raise Unusable(f"it has several columns named {twice[0]}")
    if not len(numbers):
        raise Unusable("it has no steps")
    read = {
        key: [Cells(name, by_name[name], numbers, commas) for name in held] for key, held in names.items()
    }
    acted = (column for key in read if role_of(key) in ("actions", "rewards") for column in read[key])
    closing = np.logical_and.reduce([column.empty for column in acted])
    arrays: dict[str, list[Array]] = {}
    for key, parts in read.items():
        # Nothing follows an episode's last observation, so its row needs only that and its place.
        spared = closing & (role_of(key) not in ("observations", "episodes", "copies", "steps"))
        values = [x.labels(spared) if key in LABELS else x.values(spared, key in FLAGS) for x in parts]
        arrays[key] = list(_typed(values, is_text) if role_of(key) in VECTORS else values)
    return Contents(arrays, names, list(columns.overlooked(header, names)), numbers, closing)


def _read_parquet(path: Path, columns: Columns) -> tuple[list[Named], np.ndarray]:
    """Columns that hold no role are left empty."""
    with parquet.ParquetFile(path) as file:
        listed = list(_fields(file.schema_arrow.empty_table()))
        used = {x for held in columns.assign([name for name, _ in listed]).values() for x in held}
        used |= set(map(role_of, used))
        roots = [x for x in file.schema_arrow.names if x in used]
        full = dict(_fields(table := file.read(roots)))
    return [(name, full.get(name, empty)) for name, empty in listed], np.arange(1, len(table) + 1)


def _fields(table: pa.Table, prefix: str = "") -> Iterator[Named]:
    """A struct's fields are parts, like the members of a group in HDF5."""
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_struct(column.type):
            inner = pa.table(column.flatten(), [field.name for field in column.type])
            yield from _fields(inner, f"{prefix}{name}/")
        else:
            yield prefix + name, column


def _read_csv(path: Path) -> tuple[list[Named], np.ndarray, bool]:
    """Its columns, the numbers of its rows, and whether a comma may be a decimal mark."""
    with pa.input_stream(path) as file:
        start = file.read(BLOCK_BYTES).removeprefix(b"\xef\xbb\xbf")
    above, first = next(((at, x) for at, x in enumerate(start.splitlines()) if x.strip(b" \t,;")), (0, b""))
    if not first or b"\0" in first:
        raise Unusable("it is not UTF-8 text. Save it as CSV UTF-8" if first else "it is empty")
    delimiter = max(",;\t|", key=lambda mark: first.count(mark.encode()))
    ragged: list[csv.InvalidRow] = []

    def judge(row: csv.InvalidRow) -> str:
        ragged.append(row)
        return "error" if row.text.strip() else "skip"

    # The header is read as a row, and every cell as text, so that a message can show any as it was typed.
    reading = csv.ReadOptions(
        use_threads=False, block_size=BLOCK_BYTES, skip_rows=above, autogenerate_column_names=True
    )
    parsing = csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=judge
    )
    as_text = {f"f{at}": pa.string() for at in range(first.count(delimiter.encode()) + 1)}
    try:
        table = csv.read_csv(
            path, reading, parsing, csv.ConvertOptions(check_utf8=False, column_types=as_text)
        )
    except pa.ArrowInvalid as error:
        if not ragged or not (row := ragged[-1]).text.strip():
            raise Unusable(f"it is not a CSV table ({error})") from error
        raise Unusable(
            f"row {row.number:,} has {row.actual_columns} cell(s), but the first row, which must name the "
            f"columns, has {row.expected_columns}"
        ) from error
    numbers = np.setdiff1d(above + 1 + np.arange(len(table) + len(ragged)), [row.number for row in ragged])
    cells = [pc.ascii_trim_whitespace(column.cast(pa.string())) for column in table.columns]
    # Blank rows go, and so does the header, wherever a log that was appended to repeats it.
    kept = ~(_in_all(pc.equal(x, "") for x in cells) | _in_all(pc.equal(x, x[0]) for x in cells))
    return [(decoded(column[0]), column.filter(kept)) for column in cells], numbers[kept], delimiter == ";"


def _in_all(masks: Iterable[pa.ChunkedArray]) -> np.ndarray:
    return np.logical_and.reduce([mask.to_numpy() for mask in masks])


def _typed(parts: list[np.ndarray], is_text: bool) -> list[np.ndarray]:
    """As an array file would hold them. Text does not tell 1.0 from 1, so whole numbers are integers."""
    if is_text and all((np.abs(part) < 2**53).all() and (part == part.round()).all() for part in parts):
        return [part.astype(np.int64) for part in parts]
    return [part[:, None] if part.ndim == 1 and part.dtype.kind == "f" else part for part in parts]
