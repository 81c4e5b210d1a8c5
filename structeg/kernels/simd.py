"""A vector of 16 lanes for numba kernels.

Label sets are too short for LLVM's loop vectoriser, so kernels name their vectors. LLVM splits each one into the
registers that the processor has. `+ - * /` work lane by lane and spread a scalar over the lanes. A set of lanes is
an integer with one bit for each.

`like` and `load_halves` give a *narrow* vector, of float32, for an array of that type. Arithmetic with such a vector
stays in float32, so a kernel can take its precision from its arrays.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
HALF = LANES // 2
Vector = Any  # It exists only inside compiled code.
Generator = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]
Intrinsic = tuple[Signature, Generator]  # what numba asks of an intrinsic, given its arguments' types

_INT = ir.IntType(32)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_LONGS = ir.VectorType(ir.IntType(64), LANES)
_FLAGS = ir.VectorType(ir.IntType(1), LANES)


class _VectorType(types.Type):
    def __init__(self, bits: int) -> None:
        super().__init__(name=f"float{bits}x{LANES}")
        self.bits = bits


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, numba_type: _VectorType) -> None:
        super().__init__(manager, numba_type, _DOUBLES if numba_type.bits == 64 else _FLOATS)


_VECTOR = _VectorType(64)
_NARROW = _VectorType(32)


def _shuffle(builder: ir.IRBuilder, vector: ir.Value, order: list[int]) -> ir.Value:
    return builder.shuffle_vector(vector, vector, ir.Constant(ir.VectorType(_INT, len(order)), order))


def _spread(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, wanted: types.Type
) -> ir.Value:
    """Convert a number or a vector to the wanted kind of vector."""
    vector = _FLOATS if wanted == _NARROW else _DOUBLES
    if isinstance(kind, _VectorType):
        return value if kind == wanted else (builder.fptrunc if wanted == _NARROW else builder.fpext)(value, vector)
    scalar = context.cast(builder, value, kind, types.float32 if wanted == _NARROW else types.float64)
    return _shuffle(builder, builder.insert_element(vector(ir.Undefined), scalar, _INT(0)), [0] * LANES)


def _lanewise(emit: Callable[..., ir.Value]) -> Generator:
    """Generate code for `emit(builder, *vectors)`, with all arguments made vectors of one precision."""
    return lambda context, builder, signature, values: emit(
        builder,
        *(
            _spread(context, builder, value, kind, _common(*signature.args))
            for value, kind in zip(values, signature.args)
        ),
    )


def _converted(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> ir.Value:
    return _spread(context, builder, values[-1], signature.args[-1], signature.return_type)


def _common(*operands: types.Type) -> types.Type:
    return _NARROW if _NARROW in operands else _VECTOR


def _of_array(array: types.Array) -> types.Type:
    return _NARROW if array.dtype == types.float32 else _VECTOR


def _result_type(*operands: types.Type) -> types.Type | None:
    return _common(*operands) if any(isinstance(operand, _VectorType) for operand in operands) else None


def _define_operator(functions: tuple[object, ...], instruction: str) -> None:
    generate = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))
    for function in functions:
        type_callable(function)(lambda context: lambda a, b: _result_type(a, b))
        for operands in ((_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)):
            lower_builtin(function, *operands)(generate)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv,), "fdiv")


def _larger(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _fold(builder: ir.IRBuilder, vector: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
    while (count := vector.type.count) > 1:
        lanes = list(range(count))
        vector = combine(_shuffle(builder, vector, lanes[: count // 2]), _shuffle(builder, vector, lanes[count // 2 :]))
    lane = builder.extract_element(vector, _INT(0))
    return lane if lane.type == _DOUBLES.element else builder.fpext(lane, _DOUBLES.element)


def _flags(builder: ir.IRBuilder, lanes: ir.Value) -> ir.Value:
    return builder.bitcast(builder.trunc(lanes, ir.IntType(LANES)), _FLAGS)


@intrinsic
def splat(typing: Context, value: types.Type) -> Intrinsic:
    """Put a number in every lane, or widen a vector."""
    return _VECTOR(value), _converted


@intrinsic
def like(typing: Context, array: types.Array, value: types.Type) -> Intrinsic:
    """Return the value as a vector of the array's precision."""
    return _of_array(array)(array, value), _converted


@intrinsic
def maximum(typing: Context, a: types.Type, b: types.Type) -> Intrinsic:
    """Return the larger value in each lane, and `b` where either is NaN."""
    return _common(a, b)(a, b), _lanewise(_larger)


@intrinsic
def minimum(typing: Context, a: types.Type, b: types.Type) -> Intrinsic:
    return _common(a, b)(a, b), _lanewise(lambda builder, x, y: builder.select(builder.fcmp_ordered("<", x, y), x, y))


@intrinsic
def total(typing: Context, vector: types.Type) -> Intrinsic:
    return types.float64(vector), _lanewise(lambda builder, x: _fold(builder, x, builder.fadd))


@intrinsic
def largest(typing: Context, vector: types.Type) -> Intrinsic:
    return types.float64(vector), _lanewise(lambda builder, x: _fold(builder, x, lambda a, b: _larger(builder, a, b)))


@intrinsic
def above(typing: Context, a: types.Type, b: types.Type) -> Intrinsic:
    """Return the lanes in which a > b."""

    def emit(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> ir.Value:
        return builder.zext(builder.bitcast(builder.fcmp_ordered(">", x, y), ir.IntType(LANES)), ir.IntType(64))

    return types.int64(a, b), _lanewise(emit)


@intrinsic
def where(typing: Context, lanes: types.Type, a: types.Type, b: types.Type) -> Intrinsic:
    """Take `a` in the given lanes and `b` in the others."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        pairs = zip(values[1:], signature.args[1:])
        x, y = (_spread(context, builder, value, kind, signature.return_type) for value, kind in pairs)
        return builder.select(_flags(builder, values[0]), x, y)

    return _common(a, b)(types.int64, a, b), generate


@intrinsic
def power_of_two(typing: Context, vector: types.Type) -> Intrinsic:
    """Return 2ⁿ for lanes that hold n + 1.5·2⁵², a sum whose low bits are the integer n."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        biased = builder.add(builder.bitcast(x, _LONGS), _LONGS([1023] * LANES))
        return builder.bitcast(builder.shl(biased, _LONGS([52] * LANES)), _DOUBLES)

    return _VECTOR(vector), _lanewise(emit)


@intrinsic
def exponent(typing: Context, vector: types.Type) -> Intrinsic:
    """Return the biased exponent field of each positive lane, as a number."""

    def emit(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
        field = builder.lshr(builder.bitcast(x, _LONGS), _LONGS([52] * LANES))
        return builder.sitofp(builder.trunc(field, ir.VectorType(_INT, LANES)), _DOUBLES)

    return _VECTOR(vector), _lanewise(emit)


def _address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> tuple[ir.Value, ir.Type]:
    """Return the pointer to `array[index]`, and the type of a vector stored there."""
    kind, index_kind = signature.args[:2]
    stored = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    array = context.make_array(kind)(context, builder, values[0])
    if isinstance(index_kind, types.Integer):
        assert kind.layout == "C", "only a contiguous array has flat places"
        return builder.bitcast(builder.gep(array.data, [values[1]]), stored.as_pointer()), stored
    index = [
        context.cast(builder, value, part, types.intp)
        for value, part in zip(cgutils.unpack_tuple(builder, values[1]), index_kind)
    ]
    pointer = cgutils.get_item_pointer(context, builder, kind, array, index)
    return builder.bitcast(pointer, stored.as_pointer()), stored


def _call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: list[ir.Value]) -> ir.Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _read(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
    pointer, stored = _address(context, builder, signature, values)
    if len(values) == 2:
        vector = builder.load(pointer, align=1, typ=stored)
    elif stored != _DOUBLES or _has_mask_registers(context):
        vector = _masked_load(builder, stored, pointer, _flags(builder, values[2]))
    else:
        vector = _load_by_registers(builder, pointer, values[2])
    if isinstance(stored.element, ir.IntType):
        vector = builder.sitofp(vector, _FLOATS)
    return vector if stored == _DOUBLES else builder.fpext(vector, _DOUBLES)


def _write(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
    pointer, _ = _address(context, builder, signature, values)
    vector = _spread(context, builder, values[2], signature.args[2], _of_array(signature.args[0]))
    if len(values) == 3:
        builder.store(vector, pointer, align=1)
    elif _has_mask_registers(context):
        _masked_store(builder, vector, pointer, _flags(builder, values[3]))
    else:
        _store_by_registers(builder, vector, pointer, values[3])
    return context.get_dummy_value()


def _has_mask_registers(context: BaseContext) -> bool:
    return "+avx512f" in context.codegen().magic_tuple()[2]


def _masked_load(builder: ir.IRBuilder, kind: ir.VectorType, pointer: ir.Value, flags: ir.Value) -> ir.Value:
    name = f"llvm.masked.load.v{kind.count}{kind.element.intrinsic_name}.p0"
    return _call(builder, name, kind, [pointer, _INT(1), flags, kind(None)])


def _load_by_registers(builder: ir.IRBuilder, pointer: ir.Value, lanes: ir.Value) -> ir.Value:
    """Load four lanes at a time. Before AVX-512 an empty mask still fetches its line, so it rereads the first."""
    elements = builder.bitcast(pointer, _DOUBLES.element.as_pointer())
    kind = ir.VectorType(_DOUBLES.element, 4)
    pieces = []
    for begin in range(0, LANES, 4):
        bits = builder.trunc(builder.lshr(lanes, lanes.type(begin)), ir.IntType(4))
        offset = builder.select(builder.icmp_unsigned("!=", bits, bits.type(0)), _INT(begin), _INT(0))
        source = builder.bitcast(builder.gep(elements, [offset]), kind.as_pointer())
        pieces.append(_masked_load(builder, kind, source, builder.bitcast(bits, ir.VectorType(ir.IntType(1), 4))))
    while len(pieces) > 1:
        count = 2 * pieces[0].type.count
        order = ir.Constant(ir.VectorType(_INT, count), list(range(count)))
        pieces = [builder.shuffle_vector(low, high, order) for low, high in zip(pieces[::2], pieces[1::2])]
    return pieces[0]


def _masked_store(builder: ir.IRBuilder, vector: ir.Value, pointer: ir.Value, flags: ir.Value) -> None:
    name = f"llvm.masked.store.v{vector.type.count}{vector.type.element.intrinsic_name}.p0"
    _call(builder, name, ir.VoidType(), [vector, pointer, _INT(1), flags])


def _store_by_registers(builder: ir.IRBuilder, vector: ir.Value, pointer: ir.Value, lanes: ir.Value) -> None:
    """Store a register at a time. Before AVX-512 a masked store is slow even if empty or full, unlike a branch."""
    elements = builder.bitcast(pointer, vector.type.element.as_pointer())
    size = 4 if vector.type == _DOUBLES else 8
    for begin in range(0, LANES, size):
        piece = _shuffle(builder, vector, list(range(begin, begin + size)))
        first = builder.gep(elements, [_INT(begin)])
        target = builder.bitcast(first, piece.type.as_pointer())
        bits = builder.trunc(builder.lshr(lanes, lanes.type(begin)), ir.IntType(size))
        some, one, full, done = (builder.append_basic_block() for _ in range(4))
        switch = builder.switch(bits, some)
        for pattern, block in ((0, done), (1, one), (-1, full)):
            switch.add_case(bits.type(pattern), block)
        with builder.goto_block(some):
            _masked_store(builder, piece, target, builder.bitcast(bits, ir.VectorType(ir.IntType(1), size)))
            builder.branch(done)
        with builder.goto_block(one):
            builder.store(builder.extract_element(piece, _INT(0)), first)
            builder.branch(done)
        with builder.goto_block(full):
            builder.store(piece, target, align=1)
            builder.branch(done)
        builder.position_at_end(done)


@intrinsic
def load(typing: Context, array: types.Type, index: types.Type) -> Intrinsic:
    """Load the 16 values from `array[index]` on, along a contiguous last axis. `index` is a tuple or a flat place."""
    return _VECTOR(array, index), _read


@intrinsic
def load_some(typing: Context, array: types.Type, index: types.Type, lanes: types.Type) -> Intrinsic:
    """Load only the given lanes from `array[index]` on, and leave the others 0."""
    return _VECTOR(array, index, types.int64), _read


@intrinsic
def store(typing: Context, array: types.Type, index: types.Type, vector: types.Type) -> Intrinsic:
    return types.none(array, index, vector), _write


@intrinsic
def store_some(
    typing: Context, array: types.Type, index: types.Type, vector: types.Type, lanes: types.Type
) -> Intrinsic:
    return types.none(array, index, vector, types.int64), _write


def _halves(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
) -> list[ir.Value]:
    """Return the pointers to `array[index]`, and to the place that is the third argument further on."""
    pointer, stored = _address(context, builder, signature, values)
    elements = builder.bitcast(pointer, stored.element.as_pointer())
    half = ir.VectorType(stored.element, HALF).as_pointer()
    return [builder.bitcast(start, half) for start in (elements, builder.gep(elements, [values[2]]))]


@intrinsic
def load_halves(typing: Context, array: types.Type, index: types.Type, shift: types.Type) -> Intrinsic:
    """Load 8 values from `array[index]` on, and 8 from `shift` further on. So a row of 8 to 16 needs no mask."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        half = ir.VectorType(context.get_data_type(signature.args[0].dtype), HALF)
        low, high = (
            builder.load(pointer, align=1, typ=half) for pointer in _halves(context, builder, signature, values)
        )
        return builder.shuffle_vector(low, high, ir.Constant(ir.VectorType(_INT, LANES), list(range(LANES))))

    return _of_array(array)(array, index, types.int64), generate


@intrinsic
def store_halves(
    typing: Context, array: types.Type, index: types.Type, shift: types.Type, vector: types.Type
) -> Intrinsic:
    """Store what `load_halves` loads. Where the halves overlap, they must agree."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        whole = _spread(context, builder, values[3], signature.args[3], _of_array(signature.args[0]))
        for begin, pointer in zip((0, HALF), _halves(context, builder, signature, values)):
            builder.store(_shuffle(builder, whole, list(range(begin, begin + HALF))), pointer, align=1)
        return context.get_dummy_value()

    return types.none(array, index, types.int64, vector), generate


@intrinsic
def prefetch(typing: Context, array: types.Type, index: types.Type) -> Intrinsic:
    """Start to bring `array[index]` into the cache."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = builder.bitcast(_address(context, builder, signature, values)[0], cgutils.voidptr_t)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, _INT(0), _INT(3), _INT(1)])
        return context.get_dummy_value()

    return types.none(array, index), generate


@intrinsic
def eight_bytes(typing: Context, array: types.Type, place: types.Type) -> Intrinsic:
    """Load eight bytes from a place in a contiguous array, as one number whose lowest byte is the first."""

    def generate(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        pointer = builder.bitcast(_address(context, builder, signature, values)[0], _LONGS.element.as_pointer())
        return builder.load(pointer, align=1, typ=_LONGS.element)

    return types.uint64(array, place), generate
