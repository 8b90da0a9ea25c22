"""The operator maths as Triton device functions. csrc/fuzzy_math.h has the same in C++.

A *body* takes the tile of each input operand, the constants and a compile-time variant, and
returns one tile for each output. Tiles broadcast: a value that is one a row has one column.
"""

import triton
import triton.language as tl

# Where each number stands in the `constants` tuple.
EPS = tl.constexpr(0)
SLOPE = tl.constexpr(1)
P = tl.constexpr(2)
P_LESS_ONE = tl.constexpr(3)
INPUT_SIGN = tl.constexpr(4)
OUTPUT_SIGN = tl.constexpr(5)

# A p-mean's variant is p itself if that is whole and at most this, and otherwise 0.
MAX_FIXED_POWER = 8


@triton.jit
def make_constants(p, eps, input_sign, output_sign, DTYPE: tl.constexpr):
    return (
        tl.full((), eps, DTYPE),
        tl.full((), 1 - eps, DTYPE),
        tl.full((), p, DTYPE),
        tl.full((), p - 1, DTYPE),
        tl.full((), input_sign, DTYPE),
        tl.full((), output_sign, DTYPE),
    )


@triton.jit
def divide(a, b):
    # The default float32 division is approximate, which could take a truth value past 1.
    if b.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def lo(u, eps, slope):
    return slope * u + eps


@triton.jit
def and_value(u, v, eps, slope):
    return lo(u, eps, slope) * lo(v, eps, slope)


@triton.jit
def or_value(u, v, eps, slope):
    a = slope * u
    return a + (1 - a) * (slope * v)


@triton.jit
def reichenbach(u, v, eps, slope):
    """The value and both partial derivatives."""
    a = lo(u, eps, slope)
    return (1 - a) + a * (slope * v), -slope * lo(1 - v, eps, slope), slope * a


@triton.jit
def connective(u, v, eps, slope, KIND: tl.constexpr):
    """The value and both partial derivatives; the compiler drops what is not used."""
    if KIND == 0:
        return and_value(u, v, eps, slope), slope * lo(v, eps, slope), slope * lo(u, eps, slope)
    elif KIND == 1:
        left, right = slope * lo(1 - v, eps, slope), slope * lo(1 - u, eps, slope)
        return or_value(u, v, eps, slope), left, right
    elif KIND == 2:
        return reichenbach(u, v, eps, slope)
    elif KIND == 3:
        a = lo(u, eps, slope)
        holds, quotient = a <= v, divide(v, a)
        left, right = tl.where(holds, 0, -slope * quotient / a), tl.where(holds, 0, 1 / a)
        return tl.where(holds, 1, quotient), left, right
    else:
        forth, forth_u, forth_v = reichenbach(u, v, eps, slope)
        back, back_v, back_u = reichenbach(v, u, eps, slope)
        by_forth, by_back = slope * lo(back, eps, slope), slope * lo(forth, eps, slope)
        left, right = by_forth * forth_u + by_back * back_u, by_forth * forth_v + by_back * back_v
        return and_value(forth, back, eps, slope), left, right


@triton.jit
def connective_value(tiles, constants, KIND: tl.constexpr):
    return (connective(tiles[0], tiles[1], constants[EPS], constants[SLOPE], KIND)[0],)


@triton.jit
def connective_gradients(tiles, constants, KIND: tl.constexpr):
    _, left, right = connective(tiles[0], tiles[1], constants[EPS], constants[SLOPE], KIND)
    return tiles[2] * left, tiles[2] * right


@triton.jit
def unchanged(tiles, constants, VARIANT: tl.constexpr):
    return tiles


@triton.jit
def signed(value, sign):
    """The value for a sign of 1, and 1 - value for a sign of -1."""
    return sign * value + (1 - sign) * 0.5


@triton.jit
def term(u, constants):
    return lo(signed(u, constants[INPUT_SIGN]), constants[EPS], constants[SLOPE])


@triton.jit
def power(t, m, exponent, FIXED: tl.constexpr):
    """(t / m)^exponent, with m taken as 1 while every term is 0. FIXED is -1 or the exponent."""
    divisor = tl.where(m == 0, 1, m)
    # The inverse of a subnormal number overflows.
    boost = tl.where(divisor < 2.0**-100, 2.0**64, 1.0).to(m.dtype)
    ratio = t * boost * divide(tl.full((), 1, m.dtype), divisor * boost)
    if FIXED >= 0:
        result = tl.full(ratio.shape, 1, m.dtype)
        for bit in tl.static_range(4):
            if (FIXED >> bit) & 1:
                result *= ratio
            ratio *= ratio
        return result
    else:
        # A large exponent needs exactly 1 at the maximum.
        size = tl.where(tl.abs(t) - divisor == 0, 1, tl.abs(ratio))
        odd = exponent - 2 * tl.floor(exponent * 0.5)
        minus_one_to_the = tl.where(odd == 0, 1.0, tl.where(odd == 1, -1.0, float("nan")))
        return tl.exp2(exponent * tl.log2(size)) * tl.where(t < 0, minus_one_to_the, 1.0)


@triton.jit
def root(s, n, constants, POWER: tl.constexpr):
    mean = divide(s, n)
    if POWER == 1:
        return mean
    else:
        return tl.exp2(tl.log2(mean) / constants[P])


@triton.jit
def seed(u, tiles, constants, POWER: tl.constexpr):
    """A p-mean's gradient with respect to u. `tiles` starts with mask, m, s, n, incoming."""
    m, s, n, incoming = tiles[1], tiles[2], tiles[3], tiles[4]
    gain = incoming * constants[INPUT_SIGN] * constants[OUTPUT_SIGN] * constants[SLOPE]
    if POWER == 1:
        return gain / n
    else:
        weight = gain * root(s, n, constants, POWER) / s
        return weight * power(term(u, constants), m, constants[P_LESS_ONE], POWER - 1)


@triton.jit
def pmean_input(tiles):
    return tiles[1]


@triton.jit
def pmean_gradient(tiles, constants, POWER: tl.constexpr):
    return (tl.where(tiles[0], seed(tiles[5], tiles, constants, POWER), 0),)
