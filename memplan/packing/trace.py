"""Reads and writes traces in MiniMalloc's CSV format, including variants saved by spreadsheets."""

import csv
import io
import logging
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from memplan.errors import MemplanError
from memplan.file_formats import HEADER_BYTES, check_format
from memplan.packing.model import Buffer, InvalidBufferError

_LOG = logging.getLogger("memplan.packing")
_REQUIRED = ("id", "lower", "upper", "size")
_ROLES = {
    **{name: name for name in (*_REQUIRED, "alignment", "gaps", "offset")},
    **{"buffer": "id", "buffer_id": "id", "begin": "lower", "start": "lower", "end": "upper"},
}
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
# "1,024" and "1.000" are rejected, because their values depend on the locale.
_INTEGER = re.compile(
    r"""(?P<digits>[+-]?(?:\d{1,30}
                          |\d{1,3}(?:[\s']\d{3}){1,9}
                          |\d{1,3}(?P<mark>[.,])\d{3}(?:(?P=mark)\d{3}){1,9}))
        (?:[.,](?!000$)0+)?""",
    re.VERBOSE,
)
_EXPONENT = re.compile(r"[+-]?\d(?:[.,]\d{1,30})?[eE]\+?\d{1,2}")
_GAP = re.compile(r"(-?\d{1,30})-(-?\d{1,30})(@\d+:\d+)?")
# Some spreadsheets skip white space before a formula, and accept the full-width characters.
_FORMULA = re.compile(r"\s*[-=+@\uff0d\uff1d\uff0b\uff20]")
_ESCAPED_FORMULA = re.compile(f"'+{_FORMULA.pattern}")
_SIGNED_NUMBER = re.compile(r"\s*[+-]\d+([.,]\d+)?([eE][+-]?\d+)?\s*")


@dataclass
class Trace:
    """A parsed CSV trace: for each row, its cells, its line number and its buffer."""

    path: Path
    header: list[str]
    columns: dict[str, int]
    rows: list[list[str]] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)

    def get_id(self, index: int) -> str:
        return self.rows[index][self.columns["id"]]

    def format_location(self, index: int) -> str:
        return f"{self.path}:{self.lines[index]}"

    @contextmanager
    def locate_errors(self) -> Generator[None]:
        """Converts an `InvalidBufferError` into an error that names the file and the line."""
        try:
            yield
        except InvalidBufferError as error:
            message = error.reason
            if error.other is not None:
                message += f" {self.get_id(error.other)!r} of line {self.lines[error.other]}"
            raise MemplanError(message, self.format_location(error.index)) from None

    def with_offsets(self, offsets: Sequence[int]) -> bytes:
        """Returns the trace as CSV, with `offsets` in its `offset` column."""
        column_index = self.columns.get("offset", len(self.header))
        writer = csv.writer(text := _RowsEndingInLf(), lineterminator="\r\n")
        for row, offset in zip([self.header, *self.rows], ["offset", *offsets]):
            cells = self._escape_formulas(row)
            writer.writerow([*cells[:column_index], offset, *cells[column_index + 1 :]])
        return text.getvalue().encode(errors="surrogateescape")

    def _escape_formulas(self, row: list[str]) -> list[str]:
        """Prefixes formula-like cells with an apostrophe, so that a spreadsheet treats them as
        text.

        `read_trace` removes the prefix from ids.
        """
        id_index = self.columns["id"]
        cells = [
            f"'{cell}" if _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell) else cell
            for cell in row
        ]
        if _FORMULA.match(row[id_index].lstrip("'")):
            cells[id_index] = f"'{row[id_index]}"
        return cells


class _RowsEndingInLf(io.StringIO):
    """Converts each row's CRLF terminator to LF.

    `csv.writer` is given CRLF because it quotes only the line-break characters in its terminator.
    """

    def write(self, row: str, /) -> int:
        return super().write(row.removesuffix("\r\n") + "\n")


def read_trace(path: Path) -> Trace:
    with io.TextIOWrapper(stream := path.open("rb"), "utf-8-sig", "surrogateescape", "") as file:
        check_format(stream.peek(HEADER_BYTES), str(path), "a CSV trace")
        trace, delimiter, header_line = _read_header(path, file)
        body = file.readlines()
    # Without `strict`, a stray quote would consume the following rows.
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    line_of_id: dict[str, int] = {}
    short_rows: list[tuple[int, int]] = []
    line, width, has_line_ending = header_line + 1, len(trace.header), True
    try:
        for row in reader:
            if "".join(row).strip():
                has_line_ending = body[reader.line_num - 1].endswith(("\n", "\r"))
                if len(row) < width:
                    short_rows.append((line, len(row)))
                    if not has_line_ending or any(
                        trace.columns[role] >= len(row) for role in _REQUIRED
                    ):
                        raise _make_short_row_error(trace, *short_rows[-1])
                _add_row(trace, row, line, line_of_id)
            line = header_line + reader.line_num + 1
    except (ValueError, csv.Error) as error:
        raise MemplanError(str(error), f"{path}:{line}") from None
    # Some writers omit trailing empty cells, but a single short row suggests truncation.
    if len(short_rows) == 1:
        raise _make_short_row_error(trace, *short_rows[0])
    if not has_line_ending:
        _LOG.warning(
            "%s: note: the last line has no line ending; check that it was not cut short",
            trace.format_location(-1),
        )
    _unescape_ids(trace)
    _warn_about_gap_windows(trace)
    _reject_total_row(trace)
    return trace


def _unescape_ids(trace: Trace) -> None:
    """Removes formula escapes from ids, unless that creates duplicates, as `=a` and `'=a` do."""
    index = trace.columns["id"]
    ids = [row[index][bool(_ESCAPED_FORMULA.match(row[index])) :] for row in trace.rows]
    if len(set(ids)) == len(ids):
        for row, buffer_id in zip(trace.rows, ids):
            row[index] = buffer_id


def _make_short_row_error(trace: Trace, line: int, cell_count: int) -> MemplanError:
    return MemplanError(
        f"expected {len(trace.header)} cells, got {cell_count}: the row is cut short before "
        f"{trace.header[cell_count]!r}; if it is whole, add its empty cells",
        f"{trace.path}:{line}",
    )


def _read_header(path: Path, lines: Iterator[str]) -> tuple[Trace, str, int]:
    """Skips any title lines and parses the header. Returns an empty trace, the delimiter and the
    line.
    """
    best_match, best_location = set[str](), str(path)
    for line_number, line in zip(range(1, _MAX_TITLE_LINES), lines):
        for delimiter in _DELIMITERS:
            clipped = line[: csv.field_size_limit()]
            cells = next(csv.reader([clipped], delimiter=delimiter, skipinitialspace=True), [])
            header = [c.strip().lower() if c.strip().lower() in _ROLES else c for c in cells]
            matched = {_ROLES.get(name) for name in header}.intersection(_REQUIRED)
            if len(matched) == len(_REQUIRED):
                while not header[-1].strip():
                    header.pop()
                return (
                    Trace(path, header, _map_columns(header, f"{path}:{line_number}")),
                    delimiter,
                    line_number,
                )
            if len(matched) > len(best_match):
                best_match, best_location = matched, f"{path}:{line_number}"
    missing = ", ".join(name for name in _REQUIRED if name not in best_match)
    detail = f"{missing} is missing" if best_match else "there is none"
    raise MemplanError(
        f"expected a header with id, lower, upper and size in UTF-8 text, but {detail}",
        best_location,
    )


def _map_columns(header: list[str], location: str) -> dict[str, int]:
    """Returns the column index of each role in `header`. Raises an error for a duplicate role."""
    columns: dict[str, int] = {}
    for column_index, name in enumerate(header):
        if (
            name in _ROLES
            and (first := columns.setdefault(_ROLES[name], column_index)) != column_index
        ):
            raise MemplanError(f"the columns {header[first]} and {name} mean the same", location)
    return columns


def _add_row(trace: Trace, row: list[str], line: int, line_of_id: dict[str, int]) -> None:
    width = len(trace.header)
    if len(row) != width:
        if "".join(row[width:]).strip():
            raise ValueError(f"expected {width} cells, got {len(row)}")
        row = (row + [""] * width)[:width]
    cells = {}
    for role, column_index in trace.columns.items():
        # A line break in an id was quoted, so it is intentional.
        has_line_break = role == "id" and ("\r" in row[column_index] or "\n" in row[column_index])
        cells[role] = row[column_index] = (
            row[column_index] if has_line_break else row[column_index].strip()
        )
    if not cells["id"].strip():
        raise ValueError("the id is empty")
    if (first := line_of_id.setdefault(cells["id"], line)) != line:
        raise ValueError(f"duplicate id {cells['id']!r}, first used on line {first}")
    numbers = {}
    for role, text in cells.items():
        if role in ("size", "lower", "upper") or (text and role in ("alignment", "offset")):
            numbers[role] = _parse_integer(text, trace.header[trace.columns[role]])
            if not text.isdigit():
                row[trace.columns[role]] = str(numbers[role])
    end_adjustment = int("end" in trace.header)  # `end` is inclusive, and so are its gaps.
    if numbers["upper"] >= numbers["lower"]:  # a reversed lifetime must not pass as an empty one
        numbers["upper"] += end_adjustment
    trace.rows.append(row)
    trace.lines.append(line)
    trace.buffers.append(Buffer(**numbers, gaps=_parse_gaps(cells.get("gaps", ""), end_adjustment)))


def _parse_integer(text: str, column: str) -> int:
    if text.isdecimal() and len(text) < 30:
        return int(text)
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,30}", text):
        return int(text, 16)
    if match := _INTEGER.fullmatch(text):
        return int(re.sub(r"[\s'.,]", "", match["digits"]))
    if _EXPONENT.fullmatch(text):
        number = Decimal(text.replace(",", "."))
        # Unless the digits reach down to the units, as in 4.096E+03, it may have been rounded.
        if int(number.as_tuple().exponent) <= 0 and number == int(number):
            return int(number)
    raise ValueError(f"expected a whole number in plain digits for {column}, got {text[:40]!r}")


def _parse_gaps(text: str, end_adjustment: int) -> tuple[tuple[int, int], ...]:
    """Parses half-open gaps, adding `end_adjustment` to each end. Skips gaps with a window."""
    gaps = []
    for word in text.removeprefix("'").split():  # a negative step is written escaped
        if not (match := _GAP.fullmatch(word)):
            raise ValueError(f"expected gaps such as '3-5 7-9', got {word[:40]!r}")
        start, end = int(match[1]), int(match[2])
        if not match[3]:
            gaps.append((start, end + end_adjustment * (end >= start)))
    return tuple(gaps)


def _warn_about_gap_windows(trace: Trace) -> None:
    if (column_index := trace.columns.get("gaps")) is None:
        return
    if windowed := [index for index, row in enumerate(trace.rows) if "@" in row[column_index]]:
        _LOG.warning(
            "%s: note: a gap with a window is treated as fully live (in %d of the rows)",
            trace.format_location(windowed[0]),
            len(windowed),
        )


def _reject_total_row(trace: Trace) -> None:
    """Raises an error if the last row is a spreadsheet's sum, which would be read as a buffer."""
    if len(trace.rows) > 2 and trace.get_id(-1).lower() in ("total", "sum"):
        *others, last = trace.buffers
        if last.size == sum(buffer.size for buffer in others):
            message = "this row is the sum of the others: delete it, or rename it if it is a buffer"
            raise MemplanError(message, trace.format_location(-1))
