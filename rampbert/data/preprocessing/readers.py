"""Read sources that have named fields: JSON Lines, CSV, TSV, Parquet, Arrow and Hugging Face datasets."""

import csv
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from rampbert.data.preprocessing.sources import HUB_PREFIX, Source
from rampbert.utils.errors import UserError, require_package
from rampbert.utils.hub import is_hub_name

MAX_RECORD_CHARS = 1 << 28
CHUNK_CHARS = 1 << 16
type Record = tuple[int, list[Any]]  # the line or row number, and the values of the requested columns
type Records = Iterator[Record]


def read_records(source: Source, columns: Sequence[str]) -> Records:
    """Yield (line or row number, values of `columns`) for each record of `source`."""
    return READERS[source.format](source, columns)


def match_column(names: Sequence[str], column: str, location: str) -> str:
    """Return the single name that matches `column`, exactly or else case-insensitively."""
    matches = [name for name in names if name == column] or [n for n in names if n.strip().lower() == column.lower()]
    if not matches:
        raise UserError(f"{location}: no field {column!r} among {str(list(names)):.200}; specify an existing column")
    if len(matches) > 1:
        raise UserError(f"{location}: the column {column!r} is repeated {len(matches)} times; rename all but one")
    return matches[0]


def _read_complete_lines(source: Source) -> Iterator[tuple[int, str]]:
    """Join lines from chunks, so that an oversized line is rejected before it is copied."""
    chunks, length = [], 0
    for line_number, chunk in source.read_lines(CHUNK_CHARS):
        chunks.append(chunk)
        if (length := length + len(chunk)) > MAX_RECORD_CHARS:
            raise UserError(f"{source.name}, line {line_number}: the record exceeds {MAX_RECORD_CHARS:,} characters")
        if chunk.endswith("\n"):
            line, chunks, length = "".join(chunks), [], 0
            yield line_number, line
    if chunks:
        line, chunks = "".join(chunks), []
        yield line_number, line


def _read_json_lines(source: Source, columns: Sequence[str]) -> Records:
    decode = json.JSONDecoder(strict=False).decode
    for line_number, line in _read_complete_lines(source):
        if not line or line.isspace():
            continue
        try:
            record = decode(line)
        except (ValueError, RecursionError) as error:
            record = getattr(error, "msg", "too large or too deep")
        if not isinstance(record, dict):
            cause = f"{record:.60}" if isinstance(record, str) else f"found a {type(record).__name__}"
            raise UserError(f"{source.name}, line {line_number}: expected one JSON object per line ({cause})")
        yield line_number, _select_values(record, columns, source, line_number)


def _select_values(record: dict[str, Any], columns: Sequence[str], source: Source, line_number: int) -> list[Any]:
    return [
        record[name if name in record else match_column(list(record), name, f"{source.name}, line {line_number}")]
        for name in columns
    ]


def _read_table(source: Source, columns: Sequence[str]) -> Records:
    header = next((line for _, line in _read_complete_lines(source) if line.strip(" ,;\t|\n")), "")
    separator = max("\t,;|" if source.format == "tsv" else ",;\t|", key=header.count)
    is_quoted = separator != "\t" or _is_quoted_tsv(source)
    return read_delimited(source, columns, separator, csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE)


def _is_quoted_tsv(source: Source) -> bool:
    """Spreadsheets quote their TSV, and most programs do not. A file is quoted if all of it parses that way."""
    ambiguous_field = None  # its first line number, and its line count
    try:
        for line_number, row in _read_rows(source, "\t", csv.QUOTE_MINIMAL):
            lines = [line for line in "\t".join(row).split("\n") if line.strip()]
            if len(lines) > 1 and all(line.count("\t") == len(row) - 1 for line in lines):
                ambiguous_field = ambiguous_field or (line_number, len(lines))
    except UserError:
        return False
    if ambiguous_field and source.version > 1:
        raise UserError(
            f'{source.name}, line {ambiguous_field[0]}: a quote (") opens a field that spans {ambiguous_field[1]:,} '
            "lines, each of them a complete record; remove or escape the quote, or convert the file to JSON Lines"
        )
    return True


def read_delimited(
    source: Source, columns: Sequence[str], separator: str, quoting: Any, header: list[str] | None = None
) -> Records:
    """Read CSV or TSV records. The first non-blank row is the header, unless `header` is given."""
    rows = _read_rows(source, separator, quoting, header)
    line_number, header = (1, header) if header else next(rows, (1, []))
    if not header:
        return
    # Version 1 took the last of repeated columns, and read a repeated header as a record.
    names = header if source.version > 1 else list(dict.fromkeys(header))
    indices = {name: index for index, name in enumerate(header)}
    selected = [indices[match_column(names, column, f"{source.name}, line {line_number}")] for column in columns]
    for line_number, row in rows:
        if row == header and len(row) > 1 and source.version > 1:
            raise UserError(f"{source.name}, line {line_number}: the header {str(header):.200} is repeated; remove it")
        yield line_number, [row[index] for index in selected]


def _read_rows(source: Source, separator: str, quoting: Any, header: list[str] | None = None) -> Records:
    """Yield (first line number, fields) for each non-blank row, padded to the header's length."""
    csv.field_size_limit(MAX_RECORD_CHARS)
    lines = (line for _, line in _read_complete_lines(source))
    rows = csv.reader(lines, delimiter=separator, quoting=quoting, strict=True, skipinitialspace=True)
    line_number = 1
    try:
        for row in rows:
            if any(map(str.strip, row)):
                header = header or row
                if any(header[len(row) :]) or any(row[len(header) :]):
                    raise csv.Error(f"{len(row)} fields, where the header has {len(header)}")
                yield line_number, (row + [""] * len(header))[: len(header)]
            line_number = rows.line_num + 1
    except csv.Error as error:
        raise UserError(f"{source.name}, line {line_number}: {error}") from None


def _read_columnar(source: Source, columns: Sequence[str]) -> Records:
    import pyarrow
    import pyarrow.parquet

    with source.open_bytes() as file:
        try:
            if source.format == "parquet":
                parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                names = [match_column(parquet.schema_arrow.names, column, source.name) for column in columns]
                batches = parquet.iter_batches(batch_size=64, columns=list(set(names)), use_threads=False)
            else:
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                reader = pyarrow.ipc.open_stream(file) if is_stream else pyarrow.ipc.open_file(file)
                names = [match_column(reader.schema.names, column, source.name) for column in columns]
                batches = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
            slices = (batch.slice(start, 64) for batch in batches for start in range(0, len(batch), 64))
            rows = (zip(*(batch_slice[name].to_pylist() for name in names), strict=True) for batch_slice in slices)
            yield from enumerate(map(list, chain.from_iterable(rows)), start=1)
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise UserError(f"cannot read {source.name}: {error}") from None


def _read_hub_dataset(source: Source, columns: Sequence[str]) -> Records:
    """Stream hf:NAME[:CONFIG[:SPLIT]], where NAME is on the Hub or is a local directory."""
    require_package("datasets", source.name)
    import datasets

    name, config, split, *_ = [*source.name.removeprefix(HUB_PREFIX).split(":"), "", ""]
    is_hub_name(name)  # rejects a mistyped local path
    try:
        builder = datasets.load_dataset_builder(name, config or None)
        dataset = builder.as_streaming_dataset(split or "train")
        # Other columns may contain images or audio, which must be neither downloaded nor decoded.
        if dataset.column_names:
            names = list({match_column(dataset.column_names, column, source.name): None for column in columns})
            if builder.name == "parquet":
                builder = datasets.load_dataset_builder(name, config or None, columns=names)
            dataset = builder.as_streaming_dataset(split or "train").select_columns(names)
        for row_number, record in enumerate(dataset, start=1):
            yield row_number, _select_values(record, columns, source, row_number)
    except UserError:
        raise
    except Exception as error:  # from the network, the Hub, or any format that the library reads
        raise UserError(f"cannot read {source.name}: {' '.join(str(error).split()):.300}") from None


READERS: dict[str, Callable[[Source, Sequence[str]], Records]] = {
    "json": _read_json_lines,
    "csv": _read_table,
    "tsv": _read_table,
    "parquet": _read_columnar,
    "arrow": _read_columnar,
    "hub": _read_hub_dataset,
}
