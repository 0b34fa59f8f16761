"""SIMD vectors for kernels: sixteen float32 numbers as one value.

Embedding rows are too short to repay the set-up of an automatically vectorised loop. Addresses are in bytes, and are
not checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LANES, LANES_BYTES = 16, 64
_VECTOR, _INDEX = ir.VectorType(ir.FloatType(), LANES), ir.IntType(32)


class _Lanes(types.Type):
    pass


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


_lanes = _Lanes("lanes")


@intrinsic
def load(_context: Any, address: Any) -> Any:
    """Load a vector from an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(builder.inttoptr(arguments[0], _VECTOR.as_pointer()), align=4)

    return _lanes(types.intp), emit


@intrinsic
def store(_context: Any, address: Any, value: Any) -> Any:
    """Store a vector at an address."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _VECTOR.as_pointer()), align=4)

    return types.void(types.intp, _lanes), emit


@intrinsic
def broadcast(_context: Any, number: Any) -> Any:
    """Broadcast a number to every lane of a vector."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], _INDEX(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INDEX, LANES)(None))

    return _lanes(types.float32), emit


@intrinsic
def multiply_add(_context: Any, total: Any, a: Any, b: Any) -> Any:
    """Return `total + a * b`, as one fused multiply-add where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
        return builder.call(function, [*arguments[1:], arguments[0]])

    return _lanes(_lanes, _lanes, _lanes), emit
