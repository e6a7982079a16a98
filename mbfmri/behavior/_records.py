"""The record operations of the compiled trial loops, which numba's own API lacks or compiles slowly.

A record is a pointer to its fields. These functions exist only in compiled code, and check no bounds.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def get_record(typing_context: Any, flat_records: Any, dtype: Any, index: Any) -> Any:
    """Return ``flat_records.view(dtype)[index]``, without the shape checks that a view compiles."""
    record_type = dtype.dtype

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(flat_records)(context, builder, arguments[0])
        first_record = builder.bitcast(array.data, context.get_value_type(record_type))
        return builder.gep(first_record, [arguments[2]], inbounds=True)

    return record_type(flat_records, dtype, types.intp), generate_code


@intrinsic
def copy_to_stack(typing_context: Any, record: Any) -> Any:
    """Return a copy of `record` that is valid until the caller returns or repeats this call.

    No other pointer can alias the copy, so LLVM keeps its fields in registers and drops the unread ones.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        copy = cgutils.alloca_once(builder, context.get_data_type(record))
        copy.align = context.get_abi_alignment(context.get_data_type(types.float64))
        _emit_copy(context, builder, record, arguments[0], copy)
        return copy

    return record(record), generate_code


@intrinsic
def copy_record(typing_context: Any, source: Any, destination: Any) -> Any:
    """Overwrite the record `destination` with `source`, which has the same type."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _emit_copy(context, builder, source, *arguments)
        return context.get_dummy_value()

    return types.void(source, source), generate_code


def _emit_copy(context: Any, builder: Any, record_type: Any, source: Any, destination: Any) -> None:
    size = context.get_constant(types.intp, record_type.size)
    cgutils.raw_memcpy(builder, destination, source, size, itemsize=1)
