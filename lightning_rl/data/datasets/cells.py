"""One column of a table as numbers or names, or else a message with the row and column at fault."""

import re
import unicodedata
from contextlib import suppress
from functools import cached_property
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lightning_rl.data.datasets.columns import listing
from lightning_rl.data.datasets.writing import Unusable

NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$"
NO_NUMBER = "not a finite number in the form of the others, with no unit or thousands separator"
TRUTHS = {"1": "true|yes|t|y", "0": "false|no|f|n"}
#: How a cell with nothing in it is written.
NOTHING = ["", "na", "n/a", "#n/a", "nan", "null", "none"]


def decoded(cell: pa.Scalar) -> str:
    return cell.as_buffer().to_pybytes().decode(errors="backslashreplace")


def _label(text: str) -> str:
    """Names that look alike are one, and so are 3 and the 3.0 that pandas makes of it."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", " ".join(unicodedata.normalize("NFC", text).split()))


def _is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _flags(mask: pa.ChunkedArray) -> np.ndarray:
    return mask.fill_null(False).to_numpy()


class Cells:
    """One column's cells. Those of the `spared` rows may be empty. `commas` allows a decimal comma."""

    def __init__(self, name: str, cells: pa.ChunkedArray, numbers: np.ndarray, commas: bool) -> None:
        self._name, self._numbers, self._commas = name, numbers, commas
        self._cells = cells.cast(cells.type.value_type) if pa.types.is_dictionary(cells.type) else cells

    @cached_property
    def _parsed(self) -> pa.ChunkedArray:
        """Text that is all plain numbers, as most is, need not be looked at any closer."""
        with suppress(pa.ArrowInvalid):
            if _is_text(self._cells.type):
                return self._cells.cast(pa.float64())
        return self._cells

    @cached_property
    def empty(self) -> np.ndarray:
        empty = _flags((cells := self._parsed).is_null(nan_is_null=True))
        return (
            empty | _flags(pc.is_in(pc.ascii_lower(cells), pa.array(NOTHING)))
            if _is_text(cells.type)
            else empty
        )

    def _refuse(self, row: int, why: str) -> NoReturn:
        cell = self._cells[int(row)]
        value = decoded(cell) if _is_text(cell.type) and cell.is_valid else cell.as_py()
        shown = "is empty" if value in (None, "") else f"holds {listing([str(value)])}, {why}"
        raise Unusable(f"row {self._numbers[row]:,} of the column {self._name} {shown}")

    def labels(self, spared: np.ndarray) -> np.ndarray:
        text = self._cells.cast(pa.string()).fill_null("")
        missing = (_flags(pc.equal(text, "")) | _flags(self._cells.is_null(nan_is_null=True))) & ~spared
        if missing.any():
            self._refuse(missing.argmax(), "not a name")
        coded = text.cast(pa.large_string()).combine_chunks().dictionary_encode()
        known = np.array([_label(decoded(x)) for x in coded.dictionary], np.dtypes.StringDType())
        return known[coded.indices.to_numpy()]

    def values(self, spared: np.ndarray, is_flag: bool) -> np.ndarray:
        if (missing := self.empty & ~spared).any():
            self._refuse(missing.argmax(), "not a number")
        rows = np.flatnonzero(~self.empty)
        cells, shape = self._parsed.filter(~self.empty), list[int]()
        if _is_text(cells.type) and len(cells) and pc.starts_with(cells[0], "[").as_py():
            # A list as Python or numpy prints it.
            cells = pc.split_pattern_regex(pc.ascii_trim(cells, "[] \r\n"), r"[\s,\[\]]+")
        while _is_list(cells.type) and len(cells):
            lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
            if (odd := lengths != lengths[0]).any():
                why = f"a list of {lengths[odd.argmax()]} where earlier ones have {lengths[0]}"
                self._refuse(rows[odd.argmax() * len(rows) // len(odd)], why)
            cells, shape = pc.list_flatten(cells), [*shape, int(lengths[0])]
        flat = self._numeric(cells)
        if not (fine := np.isin(flat, (0, 1)) if is_flag else np.isfinite(flat)).all():
            why = "not 0, 1, true or false" if is_flag else "not finite numbers" if shape else NO_NUMBER
            self._refuse(rows[fine.argmin() * len(rows) // len(fine)], why)
        values = np.zeros((len(self.empty), *shape), flat.dtype)
        values[rows] = flat.reshape(len(rows), *shape)
        return values

    def _numeric(self, cells: pa.ChunkedArray) -> np.ndarray:
        """NaN stands for what is no number."""
        if _is_text(cells.type):
            cells = pc.ascii_lower(cells)
            if self._commas and pc.any(pc.match_substring(cells, ",")).as_py():
                # Beside decimal commas, a point may separate thousands.
                cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
            for digit, words in TRUTHS.items():
                cells = pc.replace_substring_regex(cells, f"^({words})$", digit)
            readable = pc.match_substring_regex(cells, NUMBER)
            cells = pc.if_else(readable, cells, None).cast(pa.float64())
        elif pa.types.is_temporal(cells.type):
            return cells.to_numpy().astype(np.int64)
        elif cells.null_count or pa.types.is_decimal(cells.type) or not len(cells):
            cells = cells.cast(pa.float64()) if len(cells) else pa.chunked_array([], pa.float64())
        if (values := cells.to_numpy()).dtype.kind not in "biuf":
            raise Unusable(f"the column {self._name} holds {self._cells.type}, not numbers")
        return values
