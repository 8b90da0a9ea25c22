"""How a block of a kernel reaches its operands.

It works on tiles of ROWS rows by COLS places along them. Both are flat indices over any number of
axes. The *fast* side, along which memory runs, is a tile's last dimension.

An operand is (pointer, its first element's offset, row strides, column strides). Trailing zero
strides are left out, so that a side with none shrinks its tile. An absent operand is ().

A *gathered* input has a fifth part: the stride of one more axis, which the body indexes itself. In
place of a tile the body gets (pointers, which of them are in bounds, that stride).

The fastest axis divides into packs of PACK elements. PACKED has a bit for each input that varies
along it, and such an input's other strides divide by PACK too.

Triton 3.6 cannot compile a None inside a tuple, hence the empty ones. It also tells a function's
instances apart by their flattened arguments alone, so helpers are also told the axis counts.
"""

import triton
import triton.language as tl

BIAS = tl.constexpr(16)  # added to a first element's offset, so that this is never 1
_GATHERED = tl.constexpr(4)  # the place of that fifth part


def disguised(number: int) -> int:
    """Triton compiles anew if an integer in a tuple divides by 16, or is 1. Only 1 stays so."""
    return 3 - 2 * number


@triton.jit
def revealed(number, MULTIPLE: tl.constexpr, INDEX: tl.constexpr):
    """The rounding changes nothing, but shows the compiler that wide accesses are aligned."""
    return tl.cast((1 - (number >> 1)) // MULTIPLE * MULTIPLE, INDEX)


@triton.jit
def side(tile, count, inner_sizes, LENGTH: tl.constexpr, FAST: tl.constexpr, PACK: tl.constexpr):
    """The index along each of a side's axes, slowest first, and what is in bounds."""
    index = tl.expand_dims(tile * LENGTH + tl.arange(0, LENGTH), 0 if FAST else 1)
    inside = index < (count // PACK * PACK if FAST else count)
    UNSIGNED: tl.constexpr = tl.uint32 if tile.dtype == tl.int32 else tl.uint64  # divides quicker
    STEP: tl.constexpr = PACK if FAST else 1
    digits, rest = (), (index // STEP).to(UNSIGNED)  # so that a pack's elements share a division
    for axis in tl.static_range(len(inner_sizes) - 1, -1, -1):
        size = revealed(inner_sizes[axis], 1, UNSIGNED)
        if len(digits) == 0:
            size //= STEP
            digits = ((rest % size).to(tile.dtype) * STEP + index % STEP,)
        else:
            digits = ((rest % size).to(tile.dtype),) + digits  # noqa: RUF005 (Triton has no *)
        rest //= size
    return (rest.to(tile.dtype) if len(digits) > 0 else index,) + digits, inside  # noqa: RUF005


@triton.jit
def _offsets(digits, strides, AXES: tl.constexpr, FAST: tl.constexpr, PACK: tl.constexpr):
    """PACK is 1 for an operand that does not vary along the fastest axis."""
    INDEX: tl.constexpr = digits[0].dtype
    offsets = digits[AXES - 1] * revealed(strides[AXES - 1], 1 if FAST else PACK, INDEX)
    for axis in tl.static_range(AXES - 1):
        offsets += digits[axis] * revealed(strides[axis], PACK, INDEX)
    return offsets


@triton.jit
def _row_pointers(operand, rows, AXES: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr):
    """Where an operand's rows start."""
    digits, _ = rows
    pointer = operand[0] + (revealed(operand[1], PACK, digits[0].dtype) - BIAS)
    if AXES > 0:
        return pointer + _offsets(digits, operand[2], AXES, ACROSS, PACK)
    else:
        return pointer


@triton.jit
def _tile_pointers(
    starts, operand, rows, cols, ROW_AXES: tl.constexpr, ACROSS: tl.constexpr, PACK: tl.constexpr
):
    """The pointers of an operand that varies along the rows, and which are in bounds."""
    _, rows_inside = rows
    digits, inside = cols
    if ROW_AXES > 0:
        inside &= rows_inside
    return starts + _offsets(digits, operand[3], len(operand[3]), not ACROSS, PACK), inside


@triton.jit
def converted(values, DTYPE: tl.constexpr):
    if values.dtype.is_floating():
        return values.to(DTYPE)
    elif values.dtype == tl.int64:
        return values
    else:
        return values != 0


@triton.jit
def _to_gather_from(pointers, inside, stride):
    return pointers, inside, revealed(stride, 1, tl.int64)


@triton.jit
def hold(
    inputs,
    rows,
    DTYPE: tl.constexpr,
    ACROSS: tl.constexpr,
    PACK: tl.constexpr,
    PACKED: tl.constexpr,
):
    """What stays the same along the rows: for each input its values, or else its row pointers."""
    _, inside = rows
    held = ()
    for i in tl.static_range(len(inputs)):
        if len(inputs[i]) == 0:
            held += (tl.full((1, 1), True, tl.int1),)
        else:
            starts = _row_pointers(
                inputs[i], rows, len(inputs[i][2]), ACROSS, PACK if (PACKED >> i) & 1 else 1
            )
            if len(inputs[i][3]) > 0:
                held += (starts,)
            elif len(inputs[i]) > _GATHERED:
                if len(inputs[i][2]) > 0:
                    held += (_to_gather_from(starts, inside, inputs[i][_GATHERED]),)
                else:
                    everywhere = tl.full((1, 1), True, tl.int1)
                    start = starts + tl.zeros((1, 1), tl.int32)
                    held += (_to_gather_from(start, everywhere, inputs[i][_GATHERED]),)
            elif len(inputs[i][2]) > 0:
                held += (converted(tl.load(starts, inside, other=0), DTYPE),)
            else:
                held += (tl.broadcast_to(converted(tl.load(starts), DTYPE), (1, 1)),)
    return held


@triton.jit
def load(
    inputs,
    held,
    rows,
    cols,
    DTYPE: tl.constexpr,
    ACROSS: tl.constexpr,
    PACK: tl.constexpr,
    PACKED: tl.constexpr,
):
    """Each input's tile."""
    tiles = ()
    for i in tl.static_range(len(inputs)):
        if len(inputs[i]) == 0 or len(inputs[i][3]) == 0:
            tiles += (held[i],)
        else:
            pointers, inside = _tile_pointers(
                held[i],
                inputs[i],
                rows,
                cols,
                len(inputs[i][2]),
                ACROSS,
                PACK if (PACKED >> i) & 1 else 1,
            )
            if len(inputs[i]) > _GATHERED:
                tiles += (_to_gather_from(pointers, inside, inputs[i][_GATHERED]),)
            else:
                tiles += (converted(tl.load(pointers, inside, other=0), DTYPE),)
    return tiles


@triton.jit
def store(
    outputs, NUMBER: tl.constexpr, rows, cols, tile, ACROSS: tl.constexpr, PACK: tl.constexpr
):
    """An output has strides for every axis, even one with just one place."""
    starts = _row_pointers(outputs[NUMBER], rows, len(outputs[NUMBER][2]), ACROSS, PACK)
    pointers, inside = _tile_pointers(
        starts, outputs[NUMBER], rows, cols, len(outputs[NUMBER][2]), ACROSS, PACK
    )
    pointers, tile = tl.broadcast(pointers, tile)
    tl.store(pointers, tile, inside)
