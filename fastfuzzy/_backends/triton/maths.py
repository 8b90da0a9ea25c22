"""The ops as Triton device functions. csrc/ has the same maths in C++.

Tiles broadcast: a value that is one a row has one column. p is never a compile-time constant, so
the branches on it are taken by whole blocks, at run time.
"""

import torch
import triton
import triton.language as tl

# Whole exponents up to this are multiplied out.
MAX_MULTIPLIED_POWER = tl.constexpr(8)
_HAS_PTX = tl.constexpr(not triton.knobs.runtime.interpret and torch.version.hip is None)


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
def floor_divided(a, b):
    """Python's quotient and remainder. A divisor of 0 counts as 1, and -1 must not overflow."""
    a, b = tl.broadcast(a, b)
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    quotient = a // divisor  # rounded towards 0
    rest = a - quotient * divisor
    is_over = (rest != 0) & ((rest ^ divisor) < 0)
    quotient = tl.where(b == -1, 0 - a, quotient - is_over.to(tl.int64))
    return quotient, tl.where(is_over, rest + divisor, rest)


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
    a = slope * tl.where(u > v, u, v)  # sorted, so that swapped operands tie
    return a + (1 - a) * (slope * tl.where(u > v, v, u))


@triton.jit
def pull(w, u, shift, sign):
    _, slope = shift
    return w * (sign * slope * lo(u, shift))


# A compiled `tl.minimum` or `tl.maximum` would drop a NaN.
@triton.jit
def minimum(u, v):
    u, v = tl.broadcast(u, v)  # the interpreter cannot join a scalar's test to a tile's
    return tl.where((v < u) | (v != v), v, u)


@triton.jit
def maximum(u, v):
    u, v = tl.broadcast(u, v)
    return tl.where((v > u) | (v != v), v, u)


@triton.jit
def residuum(u, v, otherwise, HELD: tl.constexpr):
    return tl.where(u <= v, HELD, tl.where(u > v, otherwise, u + v))


@triton.jit
def gate(w, x, y, TIE: tl.constexpr, SIGN: tl.constexpr):
    return tl.where(x < y, 0, tl.where(x == y, w * (TIE * SIGN), w * SIGN))


@triton.jit
def and_luk(u, v):
    excess = u + v - 1
    return tl.where(excess < 0, 0, excess)


@triton.jit
def or_luk(u, v):
    return tl.where(u + v > 1, 1, u + v)


@triton.jit
def goguen(u, v, shift, IS_FALSITY: tl.constexpr):
    eps, _ = shift
    premise = lo(u, shift)
    if IS_FALSITY:
        excess = (u - v) + eps * (1 - u)  # premise - v, unrounded
        return tl.where((premise <= v) | (excess < 0), 0, divide(excess, premise))
    else:
        return tl.where(premise <= v, 1, divide(v, premise))


@triton.jit
def goguen_pull(w, u, v, shift):
    premise = lo(u, shift)
    return tl.where(premise <= v, 0, divide(w, premise))


@triton.jit
def sigmoid(z):
    return divide(tl.full((), 1, z.dtype), 1 + tl.exp(-z))


@triton.jit
def log1p(x):
    """For x up to 1. It adds back what rounding took from the sum."""
    rounded = 1 + x
    return tl.log(rounded) + (x - (rounded - 1))


@triton.jit
def log_sigmoid(z):
    return tl.where(z > 0, 0, z) - log1p(tl.exp(-tl.abs(z)))


@triton.jit
def log_of_pair(u, v, shift):
    _, slope = shift
    gap = slope * v
    rounded = 1 - gap  # what this loses is added back
    return tl.log(tl.where(u > v, rounded, lo(u, shift))) + tl.where(u > v, (1 - rounded) - gap, 0)


@triton.jit
def not_exp(x):
    """1 - exp(x). Near 0, dividing by the power's own logarithm cancels the power's error."""
    power = tl.exp(x)
    is_near = (tl.abs(x) < 0.5) & (power != 1)
    correction = tl.where(is_near, divide(x, tl.log(tl.where(is_near, power, 2))), 1)
    return tl.where(power == 1, 0 - x, (1 - power) * correction)


@triton.jit
def lesser_share(x, y):
    """The smaller of two numbers over the larger, from their logarithms. Equal ones give 1."""
    return tl.exp(tl.where(x == y, 0, -tl.abs(x - y)))


@triton.jit
def log_add(x, y):
    return tl.maximum(x, y) + log1p(lesser_share(x, y))


@triton.jit
def log_or(x, y):
    not_x, not_y = not_exp(x), not_exp(y)
    falsity = not_x * not_y
    excess = tl.where(falsity < 0.5, -falsity, lesser_share(x, y) * tl.where(x > y, not_x, not_y))
    return tl.where(falsity < 0.5, 0, tl.maximum(x, y)) + log1p(excess)


@triton.jit
def log_not(x):
    truth = tl.exp(x)
    rounded = 1 - truth
    falsity = tl.where(truth < 0.5, rounded, tl.where(x > 0, 0, not_exp(x)))
    return tl.log(falsity) + tl.where(truth < 0.5, (1 - rounded) - truth, 0)


@triton.jit
def ratio(x, y):
    LARGEST_GAP: tl.constexpr = 700 if x.dtype == tl.float64 else 80
    gap = x - y
    quotient = tl.exp(tl.where(gap > LARGEST_GAP, LARGEST_GAP, gap))
    return tl.where(tl.abs(y) == float("inf"), 0, quotient)


@triton.jit
def any_power(x, exponent, ORDER: tl.constexpr):
    x, exponent = tl.broadcast(x, exponent)
    result = tl.where(exponent == 0, 1, careful_power(x, tl.abs(x) == 1, exponent))
    if ORDER > 0:
        result = tl.where((x == 0) & (exponent < 0), 0, result)
    return result


@triton.jit
def unchanged(tiles, p, eps, DTYPE: tl.constexpr):
    return tiles


@triton.jit
def _rough_log2(x):
    """One instruction, where `tl.log2` takes 25. It may err by 2^-22, and takes subnormals as 0."""
    if _HAS_PTX and x.dtype == tl.float32:
        return tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
        )
    else:
        return tl.log2(x)


@triton.jit
def _inverse(x):
    """Of a normal number. A Newton step rounds it well, with none of `divide`'s registers."""
    if _HAS_PTX and x.dtype == tl.float32:
        estimate = 1 / x
        return tl.fma(estimate, tl.fma(-x, estimate, 1.0), estimate)
    else:
        return divide(tl.full((), 1, x.dtype), x)


@triton.jit
def _is_multiplied_out(exponent):
    return (exponent >= 0) & (exponent <= MAX_MULTIPLIED_POWER) & (exponent == tl.floor(exponent))


@triton.jit
def whole_power(base, exponent):
    square = base * base
    result = tl.where((exponent & 1) != 0, base, 1)
    if (exponent & 2) != 0:
        result *= square
    if exponent > 3:
        fourth = square * square
        result *= tl.where(exponent == 8, fourth * fourth, fourth)
    return result


@triton.jit
def rough_power(base, exponent):
    return tl.exp2(exponent * _rough_log2(base))


@triton.jit
def careful_power(base, is_largest, exponent):
    size = tl.where(is_largest, 1, tl.abs(base))  # a large exponent needs exactly 1 there
    odd = exponent - 2 * tl.floor(exponent * 0.5)
    minus_one_to_the = tl.where(odd == 0, 1.0, tl.where(odd == 1, -1.0, float("nan")))
    return tl.exp2(exponent * tl.log2(size)) * tl.where(base < 0, minus_one_to_the, 1.0)


@triton.jit
def power(t, m, exponent):
    """(t / m)^exponent, with m taken as 1 while every term is 0."""
    divisor = tl.where(m == 0, 1, m)
    # The inverse of a subnormal number overflows.
    boost = tl.where(divisor < 2.0**-100, 2.0**64, 1.0).to(m.dtype)
    base = t * boost * _inverse(divisor * boost)
    if exponent == 1:
        result = base
    elif exponent == 2:
        result = base * base
    elif _is_multiplied_out(exponent):
        result = whole_power(base, exponent.to(tl.int32))
    # A smaller exponent would show a subnormal ratio, and a larger one the logarithm's error.
    elif (exponent >= 0.25) & (exponent < 12) & (exponent != tl.floor(exponent)):
        result = rough_power(base, exponent)
    else:
        result = careful_power(base, tl.abs(t) - divisor == 0, exponent)
    return result


@triton.jit
def keeps_its_digits(power, exponent):
    """Whether a sum with this largest term can be trusted. A logarithm's error grows with it."""
    bound = tl.where(_is_multiplied_out(exponent), 2.0**72, 2.0**36)
    return (power < bound) & (power * bound > 1)


@triton.jit
def root(s, n, p):
    mean = divide(s, n)
    return tl.where(p == 1, mean, tl.exp2(tl.log2(mean) / p))


@triton.jit
def weight(w, s, n, p, shift, SIGN: tl.constexpr):
    _, slope = shift
    # (s / n)^(1/p) / s. Near p = 0 the state has s = n, and the mean must then be exactly 1.
    mean = tl.where(s == n, 1, s / n)
    growth = tl.where(p == 1, 1, tl.exp2(_rough_log2(mean) * (1 / p - 1)))
    return w * (SIGN * slope) * growth / n


@triton.jit
def log_ratio(t, m):
    return tl.log(tl.where(t == 0, 1, divide(t, tl.where(m == 0, 1, m))))
