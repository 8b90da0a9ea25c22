// Plain loops, which the compiler vectorises: it narrows integers to bytes better than one can with
// the vector extension.
#include "cpu/conditions.h"

#include <functional>

#include "cpu/simd.h"

namespace fastfuzzy {
namespace {

using Truth = std::uint8_t;
using Wrapping = std::uint64_t;

template <class Value>
const void* gathered(const Operand& operand, Span span, void* buffer) {
  const Value* source = static_cast<const Value*>(operand.data) + span.offset;
  if (span.step == 1 || span.length == 1) return source;
  for (int i = 0; i < span.length; ++i) static_cast<Value*>(buffer)[i] = source[i * span.step];
  return buffer;
}

template <class From, class To, class Binary>
FF_NOINLINE void map(CrispRun x, CrispRun y, int length, void* __restrict out, Binary op) {
  const From *a = static_cast<const From*>(x.values), *b = static_cast<const From*>(y.values);
  const From first_a = *a, first_b = *b;
  To* to = static_cast<To*>(out);
  if (x.uniform) {
    for (int i = 0; i < length; ++i) to[i] = op(first_a, b[i]);
  } else if (y.uniform) {
    for (int i = 0; i < length; ++i) to[i] = op(a[i], first_b);
  } else {
    for (int i = 0; i < length; ++i) to[i] = op(a[i], b[i]);
  }
}

bool is_small(CrispRun run, int length) {
  const auto* values = static_cast<const Wrapping*>(run.values);
  Wrapping bits = 0;
  for (int i = 0; i < (run.uniform ? 1 : length); ++i) bits |= values[i] + (1 << 30);
  return bits >> 31 == 0;
}

// Python's quotient or remainder, from a quotient that was rounded towards 0.
template <bool kRemainder, class Integer>
FF_INLINE Integer floored(Integer a, Integer b, Integer quotient) {
  const Integer rest = a - quotient * b, is_over = (rest != 0) & ((rest ^ b) < 0);
  return kRemainder ? rest + (b & -is_over) : quotient - is_over;
}

template <bool kRemainder>
void divide(CrispRun x, CrispRun y, int length, void* out) {
  // No vector divides integers, but doubles give small ones' quotients exactly.
  if (is_small(x, length) && is_small(y, length)) {
    return map<Index, Index>(x, y, length, out, [](std::int32_t a, std::int32_t b) {
      b += b == 0;
      return floored<kRemainder>(a, b, std::int32_t(double(a) / b));
    });
  }
  map<Index, Index>(x, y, length, out, [](Index a, Index b) {
    if (b == -1) return kRemainder ? 0 : Index(-Wrapping(a));
    b += b == 0;
    return floored<kRemainder>(a, b, a / b);
  });
}

}  // namespace

const void* read_crisp(const Operand& operand, Span span, void* buffer) {
  return (operand.dtype == DType::kBool ? gathered<Truth> : gathered<Index>)(operand, span, buffer);
}

void compute_crisp(Crisp op, CrispRun x, CrispRun y, int length, void* out) {
  const auto arithmetic = [&](auto f) { map<Wrapping, Wrapping>(x, y, length, out, f); };
  const auto comparison = [&](auto f) { map<Index, Truth>(x, y, length, out, f); };
  const auto logic = [&](auto f) { map<Truth, Truth>(x, y, length, out, f); };
  switch (op) {
    case Crisp::kAsInteger:
      return map<Truth, Index>(x, x, length, out, [](Truth a, Truth) { return a != 0; });
    case Crisp::kPlus:
      return arithmetic(std::plus<>());
    case Crisp::kMinus:
      return arithmetic(std::minus<>());
    case Crisp::kTimes:
      return arithmetic(std::multiplies<>());
    case Crisp::kQuotient:
      return divide<false>(x, y, length, out);
    case Crisp::kRemainder:
      return divide<true>(x, y, length, out);
    case Crisp::kEqual:
      return comparison(std::equal_to<>());
    case Crisp::kUnequal:
      return comparison(std::not_equal_to<>());
    case Crisp::kLess:
      return comparison(std::less<>());
    case Crisp::kAtMost:
      return comparison(std::less_equal<>());
    case Crisp::kBoth:
      return logic([](Truth a, Truth b) { return std::min(a, b); });
    case Crisp::kEither:
      return logic(std::bit_or<>());
    case Crisp::kOpposite:
      return map<Truth, Truth>(x, x, length, out, [](Truth a, Truth) { return a == 0; });
    case Crisp::kNone:
    case Crisp::kRead:
    case Crisp::kInteger:
      break;
  }
}

}  // namespace fastfuzzy
