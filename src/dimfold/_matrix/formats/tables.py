"""CSV and TSV tables. Empty cells become NaN; columns of labels are left out; what is unclear is an error."""

import collections
import csv
import io
import itertools
import re
import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.formats.files import File, optional
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.loaded import Content, Loaded

_SAMPLE_CHARACTERS = 30_000
_MISSING = ["", "NA", "N/A", "NaN", "NULL", "None", "#N/A", "<NA>", "-nan", "?"]
_MISSING_FOLDED = {word.lower() for word in _MISSING}
_TRUTHS = {"true": 1.0, "false": 0.0}
_PLAIN = r"[+-]?(\d+{0}?\d*|{0}\d+)(e[+-]?\d+)?|[+-]?inf(inity)?"
_NUMBERS = {mark: re.compile(_PLAIN.format(re.escape(mark)), re.IGNORECASE) for mark in ".,"}
# A number as it is typed or displayed: with a currency, a unit, brackets or groups of digits. A date is not one.
_DRESSED = re.compile(
    r"""(?!\d+\.\d+\.(\d\d|\d{4})$)[^\w/:]*(\d[\d.,'\u2019\uff0c\uff0e\s]*(e[+-]?\d+)?)[^\w/:]*(\s[a-z]{1,3})?""", re.I
)
_LABEL_NAME = re.compile(r"(.*[\s_.])?id|index|label|unnamed: 0", re.IGNORECASE)
_COMMENT = re.compile(r"#\s")
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


class _Dialect(NamedTuple):
    separator: str
    decimal: str
    n_skipped: int
    """Records before the data: titles, empty lines and the header."""
    names: list[str] | None
    width: int


def _text(file: File) -> io.TextIOWrapper:
    return io.TextIOWrapper(file.open_plain(), "utf-8-sig")


def _records(lines: Any, separator: str) -> Any:
    return csv.reader(map(str.strip, lines) if separator == " " else lines, delimiter=separator, skipinitialspace=True)


def _value(cell: str, decimal: str) -> float | None:
    """None for text."""
    cell = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if _NUMBERS[decimal].fullmatch(cell):
        return float(cell.replace(",", "."))
    return np.nan if cell in _MISSING_FOLDED else _TRUTHS.get(cell)


def _is_number(cell: str, decimal: str) -> bool:
    value = _value(cell, decimal)
    return value is not None and value == value


def _usual_width(records: list[list[str]]) -> int:
    rows = [record for record in records if "".join(record).strip() and not _COMMENT.match(record[0])]
    widths = collections.Counter(len(record) for record in reversed(rows))
    return widths.most_common(1)[0][0] if widths else 0


def _separator(lines: list[str]) -> str:
    # A comma may be a decimal mark or part of a name, so it gives way to any other mark that splits most lines alike.
    for separator in "\t;|, ":
        records = list(_records(lines, separator))
        n_split = sum(len(record) > 1 for record in records)
        if separator == " " and not any(_is_number(record[-1], ".") for record in records if len(record) > 1):
            break
        if n_split and 2 * n_split >= sum(bool(record) for record in records):
            return separator
    return ","


def _decimal_mark(cells: list[str], separator: str) -> str:
    with_comma = [cell for cell in cells if "," in cell and _NUMBERS[","].fullmatch(cell)]
    # 1,234 alone could be a thousand and more, and is refused later.
    return "," if any(not re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", cell) for cell in with_comma) else "."


def _is_header(first: list[str], body: list[list[str]], decimal: str) -> bool:
    numeric = [any(_is_number(record[column], decimal) for record in body) for column in range(len(first))]
    cells = list(itertools.compress(first, numeric))
    if not cells:
        return not any(_is_number(cell, decimal) for cell in first)
    values = [_value(cell, decimal) for cell in cells]
    if words := [cell for cell, value in zip(cells, values, strict=True) if value is None]:
        n_names = sum(not _DRESSED.fullmatch(word.strip()) for word in words)
        if n_names <= sum(_is_number(cell, decimal) for cell in cells) and not _LABEL_NAME.fullmatch(words[0].strip()):
            raise ValueError(f"its first row has {words[0]!r} among numbers. If that row holds names, pass header=True")
        return True
    # Names that are numbers: pandas counts from 0 after an empty corner, and years or wavelengths rise.
    numbers = np.array([value for value in values if value == value])
    if not first[0].strip() and (not numeric[0] or np.array_equal(numbers, np.arange(len(first) - 1))):
        return True
    steps = np.diff(numbers)
    labels = [column for column, is_data in enumerate(numeric) if not is_data and first[column].strip()]
    if any(record[column] == first[column] for column in labels for record in body):
        return False
    is_even = len(steps) > 0 and (steps == 1).all() if len(steps) < 3 else steps[0] > 0 and np.ptp(steps) == 0
    if is_even or (len(steps) > (0 if labels else 9) and (steps > 0).all()):
        raise ValueError("its first row could be data or names that are numbers. Pass header=True or header=False")
    return False


def _dialect(file: File, header: bool | None) -> _Dialect:
    with _text(file) as text:
        lines = text.readlines(_SAMPLE_CHARACTERS)
        lines += itertools.islice(text, 5)
    separator = _separator([line for line in lines if not line.startswith("#")] or lines)
    records = list(_records((re.sub("^# ", "#\t", line) if separator == " " else line for line in lines), separator))
    width = _usual_width(records)
    decimal = _decimal_mark([cell.strip() for record in records for cell in record], separator)

    def is_preamble(record: list[str], following: list[str]) -> bool:
        filled = [cell for cell in record if cell.strip()]
        has_numbers = any(_is_number(cell, decimal) for cell in filled)
        if filled and record[0].startswith("#"):  # a comment, unless it names the columns or is a row labelled so
            is_last = any(_is_number(cell, decimal) for cell in following) and not following[0].startswith("#")
            return len(record) != width or not is_last or (has_numbers and bool(_COMMENT.match(record[0])))
        if has_numbers:
            return False
        if not filled or len(record) < width - 1 or record[0].lower().startswith("sep="):
            return True
        return width > 1 and len(filled) == 1 and bool(record[0].strip())

    pairs: Any = zip(records, [*records[1:], []], strict=True)
    start = next((number for number, pair in enumerate(pairs) if not is_preamble(*pair)), len(records))
    if start == len(records):
        raise ValueError("it holds no rows of numbers")
    first, body = records[start], [record for record in records[start + 1 :] if len(record) == width]
    if len(first) == width - 1 and header is not False and body:
        if all(record[-1].strip() == "" for record in body):
            return _Dialect(separator, decimal, start + 1, [*first, ""], width)
        if header or not all(_is_number(cell, decimal) for cell in first):  # R leaves out the name of its row names
            return _Dialect(separator, decimal, start + 1, ["", *first], width)
    if len(first) > width and not "".join(first[width:]).strip():
        first = first[:width]
    if len(first) != width:
        raise ValueError(f"line {start + 1} has {len(first)} cells, but most lines have {width}")
    if _is_header(first, body, decimal) if header is None else header:
        first = [first[0].removeprefix("#"), *first[1:]]  # as numpy.savetxt writes it
        return _Dialect(separator, decimal, start + 1, [name.strip() for name in first], width)
    return _Dialect(separator, decimal, start, None, width)


class _Body(io.TextIOBase):
    """The rows of data, each with the right number of cells, as comma-separated text for pandas."""

    def __init__(self, text: io.TextIOWrapper, dialect: _Dialect) -> None:
        self._dialect = dialect
        self._numbered = enumerate(text, 1)
        self._skipped = 0
        self.line_numbers: list[int] = []

    def _cells(self, line: str) -> tuple[str, int, bool]:
        """The whole record that starts with ``line``, how many cells it has, and whether all are empty."""
        separator = self._dialect.separator
        if '"' not in line and separator != " ":
            return line, line.count(separator) + 1, not line.strip(f"{separator} \t\n")
        cells: list[str] = next(_records(itertools.chain([line], (more for _, more in self._numbered)), separator), [])
        written = io.StringIO()
        csv.writer(written, delimiter=separator, lineterminator="\n").writerow(cells)
        return written.getvalue(), len(cells), not "".join(cells).strip()

    def read(self, size: int | None = -1) -> str:
        dialect, lines, length = self._dialect, [], 0
        for number, line in self._numbered:
            line, n_cells, is_empty = self._cells(line)
            self._skipped += 1
            if is_empty or self._skipped <= dialect.n_skipped or (line[0] == "#" and n_cells != dialect.width):
                continue
            if n_cells > dialect.width and line.rstrip("\n").endswith(dialect.separator * (n_cells - dialect.width)):
                line = line.rstrip("\n")[: dialect.width - n_cells] + "\n"
            elif n_cells != dialect.width:
                raise ValueError(
                    f"line {number}, {line.strip()[:40]!r}, has {n_cells} cells, but most lines have {dialect.width}. "
                    "The file may be cut short; otherwise complete or remove that line"
                )
            self.line_numbers.append(number)
            lines.append(line)
            if (length := length + len(line)) > 1 << 18:
                break
        return "".join(lines)


def _numbers(cells: Any, name: str, dialect: _Dialect, line_numbers: list[int]) -> np.ndarray | None:
    """A column that pandas could not read as numbers: its values, or None if it holds labels."""
    codes, uniques = cells.factorize()  # -1 for an empty cell
    texts = [str(cell).strip() for cell in uniques]
    values = [float(cell) if isinstance(cell, int | float) else _value(cell, dialect.decimal) for cell in uniques]
    is_text = np.array([value is None for value in values] + [False])[codes]
    numbers = np.array([np.nan if value is None else value for value in values] + [np.nan])[codes]
    if not is_text.any():
        return numbers
    is_dressed = is_text & np.array([bool(_DRESSED.fullmatch(text)) for text in texts] + [False])[codes]
    is_word = is_text & np.array([any(map(str.isalpha, text)) and text[0] != "#" for text in texts] + [False])[codes]
    n_numbers = np.count_nonzero(~np.isnan(numbers) | is_dressed)
    # Labels that happen to be numbers are few, and come among many different words.
    if n_numbers and (len(set(codes[is_word & ~is_dressed])) < 3 or 2 * n_numbers >= np.count_nonzero(codes >= 0)):
        row = int(is_text.argmax())
        raise ValueError(
            f"line {line_numbers[row]} has {texts[codes[row]]!r} in column {name}, which holds numbers. Write it as a "
            f"plain number such as 1234{dialect.decimal}5, or leave the cell empty if it is unknown. "
            "If the column holds labels, end its name with _id"
        )
    return None


def _load(file: File, dialect: _Dialect, _: Job) -> Content:
    pandas = optional("pandas")
    with _text(file) as text, warnings.catch_warnings(action="ignore", category=pandas.errors.DtypeWarning):
        body = _Body(text, dialect)
        frame = pandas.read_csv(
            body,
            sep=dialect.separator,
            decimal=dialect.decimal,
            names=range(dialect.width),
            skipinitialspace=dialect.separator != " ",
            skip_blank_lines=False,
            na_values=_MISSING,
            keep_default_na=False,
            # From 3.1 on, pandas always reads exactly, and warns of this option.
            **{"float_precision": "round_trip"} if np.lib.NumpyVersion(pandas.__version__) < "3.1.0" else {},
        )
    if not len(frame):
        raise ValueError("it holds no rows of numbers")
    data = {}
    for number, cells in frame.items():
        name = "" if dialect.names is None else dialect.names[number]
        if isinstance(last := cells.iloc[-1], str) and _TOTAL.fullmatch(last.strip()):
            raise ValueError(f"line {body.line_numbers[-1]} is labelled {last!r}, not as a sample. Remove that line")
        if dialect.names is not None and number == 0 and not name:  # row names, as pandas and R write them
            continue
        if _LABEL_NAME.fullmatch(name) and (cells.dtype.kind != "f" or not (cells % 1).any()):
            continue
        title = repr(name) if name else str(number + 1)
        values = cells.to_numpy() if cells.dtype.kind in "biuf" else _numbers(cells, title, dialect, body.line_numbers)
        if values is not None:
            data[number] = values
    # Spreadsheets pad a table with empty columns that have no name.
    for number in [number for number in data if dialect.names is not None and not dialect.names[number]]:
        if np.isnan(data[number]).all():
            del data[number]
    while dialect.names is None and data and np.isnan(data[max(data)]).all():
        del data[max(data)]
    if not data:
        raise ValueError("it holds no column of numbers")
    rows = np.stack(list(data.values()), axis=1, dtype=np.float64)
    return Content(rows, None if dialect.names is None else np.array([dialect.names[n] for n in data], dtype=object))


def open_table(file: File, header: bool | None) -> Source:
    with file.reading():
        dialect = _dialect(file, header)
        n_lines = 1 + sum(max(chunk.count(b"\n"), chunk.count(b"\r")) for chunk in file.chunks())
    # Each cell is in pandas' pieces, in its table and in the result; a line has its number and perhaps a label.
    return Loaded(file, partial(_load, file, dialect), n_lines * (24 * dialect.width + 120))
