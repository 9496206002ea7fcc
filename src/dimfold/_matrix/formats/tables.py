"""CSV and TSV tables. Empty cells become NaN; columns of labels are left out; what is unclear is an error."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dimfold._kernels.job import Job
from dimfold._matrix.formats.cells import read_numbers
from dimfold._matrix.formats.files import File, count_byte
from dimfold._matrix.sources.base import Source
from dimfold._matrix.sources.loaded import Content, Loaded

_SAMPLE_CHARACTERS = 30_000
_RUN_CHARACTERS = 1 << 17
_ALL_BYTES = bytes(range(256))
_MISSING = {"", "na", "n/a", "nan", "null", "none", "#n/a", "<na>", "-nan", "?"}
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
    return np.nan if cell in _MISSING else _TRUTHS.get(cell)


def _is_number(cell: str, decimal: str) -> bool:
    value = _value(cell, decimal)
    return value is not None and value == value


def _usual_width(records: list[list[str]]) -> int:
    rows = [record for record in records if "".join(record).strip() and not _COMMENT.match(record[0])]
    widths = collections.Counter(len(record) for record in reversed(rows))
    return widths.most_common(1)[0][0] if widths else 0


def _separator(lines: list[str]) -> str:
    # A comma may be a decimal mark or part of a name, so it gives way to any other mark that splits most lines alike.
    for separator in [mark for mark in "\t;|, " if any(mark in line for line in lines)]:
        records = list(_records(lines, separator))
        n_split = sum(len(record) > 1 for record in records)
        if separator == " " and not any(_is_number(record[-1], ".") for record in records if len(record) > 1):
            break
        if n_split and 2 * n_split >= sum(bool(record) for record in records):
            return separator
    return ","


def _decimal_mark(cells: list[str]) -> str:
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
    decimal = _decimal_mark([cell.strip() for record in records for cell in record])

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


def _plain_cells(lines: str, dialect: _Dialect) -> bytes | None:
    """The cells of ``lines``, one to a line, if each line is a full row that can be split at every separator."""
    separator, text = dialect.separator.encode(), f"\n{lines}".encode()
    if b'"' in text:  # those around a whole cell, with no separator in it, mean nothing
        text = re.sub(rb'"(?<=[%b\n]")([^"%b\n]*)"(?=[%b\n])' % (3 * (separator,)), lambda cell: cell[1], text)
    marks = text.translate(None, _ALL_BYTES.translate(None, separator + b'\n\t"'))[1:]
    row = separator * (dialect.width - 1) + b"\n"
    if marks != row * (len(marks) // len(row)) or re.search(rb"\n[%b ]*\n" % separator, text):
        return None
    cells = text.replace(separator, b"\n")
    return None if separator == b" " and b"\n\n" in cells else cells[1:]


def _record(line: str, following: Iterable[str], separator: str) -> tuple[list[str], int]:
    """The cells of the record that starts with ``line``, and how many lines it takes: quotes may span several."""
    if '"' not in line and separator != " ":
        return line.removesuffix("\n").split(separator), 1
    reader = _records(itertools.chain([line], following), separator)
    return [cell.replace("\n", " ") for cell in next(reader, [])], reader.line_num


def _runs(text: io.TextIOWrapper, dialect: _Dialect) -> Iterator[tuple[bytes, Sequence[int]]]:
    """Runs of rows of data: their cells, one to a line, and the line of the file on which each row starts."""
    first, width = 1, dialect.width
    for _ in range(dialect.n_skipped):
        first += _record(text.readline(), text, dialect.separator)[1]
    while lines := text.read(_RUN_CHARACTERS) + text.readline():
        lines += "\n" * (not lines.endswith("\n"))
        if (plain := _plain_cells(lines, dialect)) is not None:
            n_lines = count_byte(plain, b"\n") // width
            yield plain, range(first, first + n_lines)
            first += n_lines
            continue
        rows, starts, run = [], [], io.StringIO(lines)
        for line in run:
            cells, n_lines = _record(line, itertools.chain(run, text), dialect.separator)
            if "".join(cells).strip() and (len(cells) == width or not cells[0].startswith("#")):
                if len(cells) < width or any(cells[width:]):
                    raise ValueError(
                        f"line {first}, {line.strip()[:40]!r}, has {len(cells)} cells, but most lines have {width}. "
                        "The file may be cut short; otherwise complete or remove that line"
                    )
                rows.append("\n".join(cells[:width]))
                starts.append(first)
            first += n_lines
        if rows:
            yield "\n".join([*rows, ""]).encode(), starts


class _Texts(NamedTuple):
    """The cells of a column that are neither numbers nor missing."""

    first_line: int
    cells: list[str]


def _read_body(file: File, dialect: _Dialect) -> tuple[np.ndarray, dict[int, _Texts]]:
    """All rows, with NaN for text, and that text by column."""
    blocks, texts, width = [], dict[int, _Texts](), dialect.width
    with _text(file) as text:
        for cells, starts in _runs(text, dialect):
            values, places, words = read_numbers(cells, dialect.decimal)
            meanings = {word: _value(word, dialect.decimal) for word in set(words)}
            values[places] = list(map(meanings.get, words))
            blocks.append(values.reshape(-1, width))
            last_row = list(itertools.compress(words[-width:], places[-width:] >= len(values) - width))
            if stripped := {word: word.strip() for word, meaning in meanings.items() if meaning is None}:
                for place, word in zip(places.tolist(), words, strict=True):
                    if word in stripped:
                        if place % width not in texts:
                            texts[place % width] = _Texts(starts[place // width], [])
                        texts[place % width].cells.append(stripped[word])
    if not blocks:
        raise ValueError("it holds no rows of numbers")
    if total := next((word for word in last_row if _TOTAL.fullmatch(word.strip())), None):
        raise ValueError(f"line {starts[-1]} is labelled {total!r}, not as a sample. Remove that line")
    return np.concatenate(blocks), texts


def _check_labels(texts: _Texts, values: np.ndarray, name: str, decimal: str) -> None:
    """Refuse a column with text in it, unless it holds labels."""
    n_plain = np.count_nonzero(~np.isnan(values))
    n_numbers = n_plain + sum(map(bool, map(_DRESSED.fullmatch, texts.cells)))
    if not n_numbers:
        return
    # Labels that happen to be numbers are few, and come among many different words.
    words = {cell for cell in texts.cells if any(map(str.isalpha, cell)) and cell[0] != "#"}
    if sum(not _DRESSED.fullmatch(word) for word in words) < 3 or 2 * n_numbers >= n_plain + len(texts.cells):
        raise ValueError(
            f"line {texts.first_line} has {texts.cells[0]!r} in column {name}, which holds numbers. Write it as a "
            f"plain number such as 1234{decimal}5, or leave the cell empty if it is unknown. "
            "If the column holds labels, end its name with _id"
        )


def _load(file: File, dialect: _Dialect, _: Job) -> Content:
    rows, texts = _read_body(file, dialect)
    names, kept = dialect.names, []
    for number, values in enumerate(rows.T):
        name = "" if names is None else names[number]
        if names is not None and number == 0 and not name:  # row names, as pandas and R write them
            continue
        if _LABEL_NAME.fullmatch(name) and (number in texts or not (np.floor(values) < values).any()):
            continue
        if number in texts:
            _check_labels(texts[number], values, repr(name) if name else str(number + 1), dialect.decimal)
        elif names is None or name or not np.isnan(values).all():  # spreadsheets pad with unnamed, empty columns
            kept.append(number)
    while names is None and kept and np.isnan(rows[:, kept[-1]]).all():
        kept.pop()
    if not kept:
        raise ValueError("it holds no column of numbers")
    rows = rows if len(kept) == dialect.width else rows.take(kept, axis=1)
    return Content(rows, None if names is None else np.array(names, dtype=object)[kept])


def open_table(file: File, header: bool | None) -> Source:
    with file.reading():
        dialect = _dialect(file, header)
        n_lines = 1 + sum(max(count_byte(chunk, b"\n"), count_byte(chunk, b"\r")) for chunk in file.chunks())
    # Each cell is in its block and in the result, with room for the text being read; a line may have a label.
    return Loaded(file, partial(_load, file, dialect), n_lines * (24 * dialect.width + 120))
