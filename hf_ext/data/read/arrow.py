"""Rows from Parquet and Arrow."""

import itertools
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from hf_ext.data.read.row import OpenFile, Row


def arrow_rows(source: OpenFile, file: IO[bytes], parquet: bool) -> Iterator[Row]:
    batches: Iterable[pa.RecordBatch]
    if parquet:
        batches = pq.ParquetFile(file).iter_batches(batch_size=256)
    else:
        magic = file.read(6)
        file.seek(0)
        if magic == b"ARROW1":
            arrow = pa.ipc.open_file(file)
            batches = map(arrow.get_batch, range(arrow.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
    slices = (batch.slice(start, 256) for batch in batches for start in range(0, len(batch), 256))
    numbers = itertools.count(1)
    for part in slices:
        size = part.nbytes // len(part)
        for values in _as_displayed(part).to_pylist():
            values = {name: _without_nulls(value) for name, value in values.items()}
            yield Row(f"{source.name} row {next(numbers)}", values, size)


def _as_displayed(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Widened directly, a float32 0.1 is 0.10000000149011612. By way of its text it stays 0.1."""

    def swapped(kind: pa.DataType, new: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([member.with_type(swapped(member.type, new)) for member in kind])
        # A list of bare numbers is an embedding or a mask: long, and never text.
        if isinstance(kind, pa.ListType | pa.LargeListType) and pa.types.is_struct(kind.value_type):
            inner = swapped(kind.value_type, new)
            return kind if inner == kind.value_type else pa.large_list(inner)
        return new if kind == pa.float32() else kind

    columns = [c.cast(swapped(c.type, pa.string())).cast(swapped(c.type, pa.float64())) for c in batch.columns]
    return pa.RecordBatch.from_arrays(columns, batch.schema.names)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every struct the fields of all the others, as nulls: each tool would gain the others' parameters."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value
