"""How a block of a kernel reaches its operands.

It works on tiles of ROWS rows by COLS places along them. Both are flat indices over any number of
axes. The *fast* side, along which memory runs, is a tile's last dimension.

An operand is (pointer, its first element's offset, row strides, column strides). Strides are
() where it does not vary, which shrinks its tile, and the whole operand is () where it is absent.
The host promises that the fast side divides into aligned packs of PACK elements.

Triton 3.6 cannot compile a None inside a tuple, hence the empty ones. It also tells a function's
instances apart by their flattened arguments alone, so helpers take an operand's parts one by one.
"""

import triton
import triton.language as tl

BIAS = tl.constexpr(16)  # added to a first element's offset, so that this is never 1


def disguised(number: int) -> int:
    """Triton compiles anew if an integer in a tuple divides by 16, or is 1. Only 1 stays so."""
    return 3 - 2 * number


@triton.jit
def _revealed(number, MULTIPLE: tl.constexpr, INDEX: tl.constexpr):
    """The rounding changes nothing, but shows the compiler that wide accesses are aligned."""
    return tl.cast((1 - (number >> 1)) // MULTIPLE * MULTIPLE, INDEX)


@triton.jit
def side(tile, count, inner_sizes, LENGTH: tl.constexpr, FAST: tl.constexpr, PACK: tl.constexpr):
    """The index along each of a side's axes, slowest first, and what is in bounds."""
    index = tl.expand_dims(tile * LENGTH + tl.arange(0, LENGTH), 0 if FAST else 1)
    inside = index < (count // PACK * PACK if FAST else count)
    UNSIGNED: tl.constexpr = tl.uint32 if tile.dtype == tl.int32 else tl.uint64  # divides quicker
    digits, rest = (), index.to(UNSIGNED)
    for axis in tl.static_range(len(inner_sizes) - 1, -1, -1):
        size = _revealed(inner_sizes[axis], PACK if FAST and len(digits) == 0 else 1, UNSIGNED)
        digits = ((rest % size).to(tile.dtype),) + digits  # noqa: RUF005 (Triton has no *)
        rest //= size
    return (rest.to(tile.dtype),) + digits, inside  # noqa: RUF005


@triton.jit
def _offsets(digits, strides, FAST: tl.constexpr, PACK: tl.constexpr):
    LAST: tl.constexpr = len(digits) - 1
    offsets = digits[LAST] * _revealed(strides[LAST], 1 if FAST else PACK, digits[0].dtype)
    for axis in tl.static_range(LAST):
        offsets += digits[axis] * _revealed(strides[axis], PACK, digits[0].dtype)
    return offsets


@triton.jit
def row_pointers(operands, NUMBER: tl.constexpr, rows, ACROSS: tl.constexpr, PACK: tl.constexpr):
    """Where an operand's rows start."""
    digits, _ = rows
    IS_PACKED: tl.constexpr = len(operands[NUMBER][2 if ACROSS else 3]) > 0
    MULTIPLE: tl.constexpr = PACK if IS_PACKED else 1
    first = _revealed(operands[NUMBER][1], MULTIPLE, digits[0].dtype) - BIAS
    pointers = operands[NUMBER][0] + first
    if len(operands[NUMBER][2]) > 0:
        return pointers + _offsets(digits, operands[NUMBER][2], ACROSS, MULTIPLE)
    else:
        return pointers


@triton.jit
def _tile_pointers(
    starts, col_strides, rows, cols, BY_ROW: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr
):
    """The pointers of an operand that varies along the rows, and which are in bounds."""
    (_, rows_inside), (digits, inside) = rows, cols
    if BY_ROW:
        inside &= rows_inside
    MULTIPLE: tl.constexpr = PACK if BY_ROW or not ACROSS else 1
    return starts + _offsets(digits, col_strides, not ACROSS, MULTIPLE), inside


@triton.jit
def _converted(values, DTYPE: tl.constexpr):
    if values.dtype.is_floating():
        return values.to(DTYPE)
    else:
        return values != 0


@triton.jit
def hold(inputs, rows, DTYPE: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr):
    """What stays the same along the rows: for each input its values, or else its row pointers."""
    _, inside = rows
    held = ()
    for i in tl.static_range(len(inputs)):
        if len(inputs[i]) == 0:
            held += (tl.full((1, 1), True, tl.int1),)
        elif len(inputs[i][3]) > 0:
            held += (row_pointers(inputs, i, rows, ACROSS, PACK),)
        elif len(inputs[i][2]) > 0:
            values = tl.load(row_pointers(inputs, i, rows, ACROSS, PACK), inside, other=0)
            held += (_converted(values, DTYPE),)
        else:
            value = _converted(tl.load(row_pointers(inputs, i, rows, ACROSS, PACK)), DTYPE)
            held += (tl.broadcast_to(value, (1, 1)),)
    return held


@triton.jit
def load(inputs, held, rows, cols, DTYPE: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr):
    """Each input's tile."""
    tiles = ()
    for i in tl.static_range(len(inputs)):
        if len(inputs[i]) == 0 or len(inputs[i][3]) == 0:
            tiles += (held[i],)
        else:
            pointers, inside = _tile_pointers(
                held[i], inputs[i][3], rows, cols, len(inputs[i][2]) > 0, ACROSS, PACK
            )
            tiles += (_converted(tl.load(pointers, inside, other=0), DTYPE),)
    return tiles


@triton.jit
def store(
    outputs, NUMBER: tl.constexpr, rows, cols, tile, ACROSS: tl.constexpr, PACK: tl.constexpr
):
    """An output has strides on both sides, even where a side has just one place."""
    starts = row_pointers(outputs, NUMBER, rows, ACROSS, PACK)
    pointers, inside = _tile_pointers(starts, outputs[NUMBER][3], rows, cols, True, ACROSS, PACK)
    pointers, tile = tl.broadcast(pointers, tile)
    tl.store(pointers, tile, inside)
