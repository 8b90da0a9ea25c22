"""The ops as Triton device functions. csrc/fuzzy_math.h has the same maths in C++.

Tiles broadcast: a value that is one a row has one column. p is never a compile-time constant, so
the branches on it are taken by whole blocks, at run time.
"""

import triton
import triton.language as tl

# Whole exponents up to this are multiplied out.
MAX_MULTIPLIED_POWER = tl.constexpr(8)


@triton.jit
def shift_of(eps, DTYPE: tl.constexpr):
    return tl.cast(eps, DTYPE), tl.cast(1 - eps, DTYPE)


@triton.jit
def divide(a, b):
    # The default float32 division is approximate, which could take a truth value past 1.
    if b.dtype == tl.float32:
        a, b = tl.broadcast(a, b)
        return tl.div_rn(a, b)
    else:
        return a / b


@triton.jit
def lo(u, shift):
    eps, slope = shift
    return slope * u + eps


@triton.jit
def and_value(u, v, shift):
    return lo(u, shift) * lo(v, shift)


@triton.jit
def or_value(u, v, shift):
    _, slope = shift
    a = slope * u
    return a + (1 - a) * (slope * v)


@triton.jit
def pull(w, u, shift, SIGN: tl.constexpr):
    _, slope = shift
    return w * (SIGN * slope * lo(u, shift))


@triton.jit
def unchanged(tiles, p, eps, DTYPE: tl.constexpr):
    return tiles


@triton.jit
def power(t, m, exponent):
    """(t / m)^exponent, with m taken as 1 while every term is 0."""
    divisor = tl.where(m == 0, 1, m)
    # The inverse of a subnormal number overflows.
    boost = tl.where(divisor < 2.0**-100, 2.0**64, 1.0).to(m.dtype)
    ratio = t * boost * divide(tl.full((), 1, m.dtype), divisor * boost)
    if (exponent >= 0) & (exponent <= MAX_MULTIPLIED_POWER) & (exponent == tl.floor(exponent)):
        bits = exponent.to(tl.int32)
        result = tl.where((bits & 1) == 1, ratio, 1)
        while bits > 1:
            bits >>= 1
            ratio *= ratio
            if (bits & 1) == 1:
                result *= ratio
    else:
        # A large exponent needs exactly 1 at the maximum.
        size = tl.where(tl.abs(t) - divisor == 0, 1, tl.abs(ratio))
        odd = exponent - 2 * tl.floor(exponent * 0.5)
        minus_one_to_the = tl.where(odd == 0, 1.0, tl.where(odd == 1, -1.0, float("nan")))
        result = tl.exp2(exponent * tl.log2(size)) * tl.where(t < 0, minus_one_to_the, 1.0)
    return result


@triton.jit
def root(s, n, p):
    mean = divide(s, n)
    return tl.where(p == 1, mean, tl.exp2(tl.log2(mean) / p))


@triton.jit
def weight(w, s, n, p, shift, SIGN: tl.constexpr):
    _, slope = shift
    # For p = 1 it is 1 / n even where s is 0.
    per_term = tl.where(p == 1, 1 / n, root(s, n, p) / s)
    return w * (SIGN * slope) * per_term


@triton.jit
def log_ratio(t, m):
    return tl.log(tl.where(t == 0, 1, divide(t, tl.where(m == 0, 1, m))))
