// The few vector primitives that differ between instruction sets. Every kernel is written once,
// over these and the compiler's own vector arithmetic.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FXCAST_INLINE inline __attribute__((always_inline))
#define FXCAST_UNROLL _Pragma("GCC unroll 16")

namespace fxcast {

using Index = int64_t;
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

#ifdef __AVX2__
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));
typedef float Four __attribute__((vector_size(16)));

constexpr Index ceil_div(Index value, Index unit) { return (value + unit - 1) / unit; }
constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

FXCAST_INLINE Vector splat(float value) { return value - Vector{}; }

template <class V>
FXCAST_INLINE V select(Mask mask, V yes, V no) {
  return mask ? yes : no;
}

FXCAST_INLINE Vector load(const float* from) { return *(const Unaligned*)from; }
FXCAST_INLINE void store(float* to, Vector value) { *(Unaligned*)to = value; }

#ifdef __AVX2__

constexpr bool kWideningIsFree = true;

FXCAST_INLINE Bits load_bits(const void* from) {
  return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from));
}

FXCAST_INLINE void store_bits(void* to, Bits bits) {
  __m256i both = (__m256i)bits;
  __m128i packed =
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
  _mm_storeu_si128((__m128i*)to, packed);
}

FXCAST_INLINE Vector load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from));
}

FXCAST_INLINE void store(Float16* to, Vector value) {
  _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

// NaN stays NaN, because these instructions return their second operand when either is one.
FXCAST_INLINE Vector clamp(Vector value, float low, float high) {
  return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), value));
}

// The sum of the lanes of each argument.
FXCAST_INLINE Four sum_each(Vector a, Vector b, Vector c, Vector d) {
  __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
  return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

FXCAST_INLINE void transpose(Vector (&rows)[kLanes]) {
  __m256 pairs[8], fours[8];
  FXCAST_UNROLL
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
  }
  FXCAST_UNROLL
  for (int i = 0; i < 8; i += 2) {
    int first = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  FXCAST_UNROLL
  for (int i = 0; i < 4; ++i) {
    rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
}

// From triples in a row to one vector for each place in a triple.
FXCAST_INLINE void deinterleave(Vector (&values)[3]) {
  const __m256 a = values[0], b = values[1], c = values[2];
  auto gather = [](__m256 first, __m256 second, __m256 third, __m256i order) {
    __m256 mixed = _mm256_blend_ps(_mm256_blend_ps(first, second, 0x92), third, 0x24);
    return _mm256_permutevar8x32_ps(mixed, order);
  };
  values[0] = gather(a, b, c, _mm256_setr_epi32(0, 3, 6, 1, 4, 7, 2, 5));
  values[1] = gather(c, a, b, _mm256_setr_epi32(1, 4, 7, 2, 5, 0, 3, 6));
  values[2] = gather(b, c, a, _mm256_setr_epi32(2, 5, 0, 3, 6, 1, 4, 7));
}

#else

constexpr bool kWideningIsFree = false;

FXCAST_INLINE void deinterleave(Vector (&values)[3]) {
  const Vector a = values[0], b = values[1], c = values[2];
  values[0] = Vector{a[0], a[3], b[2], c[1]};
  values[1] = Vector{a[1], b[0], b[3], c[2]};
  values[2] = Vector{a[2], b[1], c[0], c[3]};
}

typedef uint16_t HalfBits __attribute__((vector_size(2 * kLanes)));

FXCAST_INLINE Bits load_bits(const void* from) {
  HalfBits bits;
  std::memcpy(&bits, from, sizeof bits);
  return __builtin_convertvector(bits, Bits);
}

FXCAST_INLINE void store_bits(void* to, Bits bits) {
  HalfBits narrow = __builtin_convertvector(bits, HalfBits);
  std::memcpy(to, &narrow, sizeof narrow);
}

#ifdef __aarch64__

FXCAST_INLINE Vector load(const Float16* from) {
  float16x4_t value;
  std::memcpy(&value, from, sizeof value);
  return (Vector)vcvt_f32_f16(value);
}

FXCAST_INLINE void store(Float16* to, Vector value) {
  float16x4_t narrow = vcvt_f16_f32((float32x4_t)value);
  std::memcpy(to, &narrow, sizeof narrow);
}

#else

// The difference between the exponent biases of float32 and float16, in float32's exponent field.
constexpr uint32_t kRebias = (127 - 15) << 23;

FXCAST_INLINE Vector load(const Float16* from) {
  Bits bits = load_bits(from);
  Mask magnitude = (Mask)(bits & 0x7fff);
  Bits normal = ((Bits)magnitude << 13) + kRebias;
  normal |= (Bits)(magnitude >= 0x7c00) & 0x7f800000;
  Bits subnormal = (Bits)(__builtin_convertvector(magnitude, Vector) * 0x1p-24f);
  return (Vector)(select(magnitude < 0x400, subnormal, normal) | (bits >> 15 << 31));
}

FXCAST_INLINE void store(Float16* to, Vector value) {
  Bits bits = (Bits)value & 0x7fffffff;
  Vector magnitude = (Vector)bits;
  Bits normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  // Floats from 0.5 to 1 are spaced as float16's subnormals are, so the addition does the rounding.
  Bits subnormal = (Bits)(magnitude + 0.5f) - (Bits)splat(0.5f);
  Bits result = select(magnitude < 0x1p-14f, subnormal, normal);
  result = select(magnitude >= 0x1p16f, Bits{} + 0x7c00, result);
  result = select(value != value, Bits{} + 0x7e00, result);
  store_bits(to, result | ((Bits)value >> 31 << 15));
}

#endif

FXCAST_INLINE Vector clamp(Vector value, float low, float high) {
  value = select(value < low, splat(low), value);
  return select(value > high, splat(high), value);
}

FXCAST_INLINE void transpose(Vector (&rows)[kLanes]) {
  Vector a = rows[0], b = rows[1], c = rows[2], d = rows[3];
  FXCAST_UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = Vector{a[i], b[i], c[i], d[i]};
}

FXCAST_INLINE Four sum_each(Vector a, Vector b, Vector c, Vector d) {
  Vector rows[] = {a, b, c, d};
  transpose(rows);
  return (rows[0] + rows[1]) + (rows[2] + rows[3]);
}

#endif

FXCAST_INLINE Vector load(const BFloat16* from) { return (Vector)(load_bits(from) << 16); }

FXCAST_INLINE void store(BFloat16* to, Vector value) {
  Bits bits = (Bits)value;
  Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_bits(to, select(value != value, Bits{} + 0x7fc0, nearest_even));
}

// The widest vector, which only the tiles of a product use: the rest is bound by memory.
#ifdef __AVX512F__

constexpr Index kWideLanes = 16;
typedef float Wide __attribute__((vector_size(4 * kWideLanes)));

FXCAST_INLINE Wide load_wide(const float* from) { return _mm512_loadu_ps(from); }
FXCAST_INLINE void store(float* to, Wide value) { _mm512_storeu_ps(to, value); }

// The conversions without a mask compile to the same code, with false warnings from g++ 12.
constexpr __mmask16 kAllLanes = 0xffff;

FXCAST_INLINE Wide load_wide(const Float16* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_si256((const __m256i*)from));
}

FXCAST_INLINE Wide load_wide(const BFloat16* from) {
  __m512i bits = _mm512_maskz_cvtepu16_epi32(kAllLanes, _mm256_loadu_si256((const __m256i*)from));
  return _mm512_castsi512_ps(_mm512_maskz_slli_epi32(kAllLanes, bits, 16));
}

#else

constexpr Index kWideLanes = kLanes;
using Wide = Vector;

#endif

// `V` is `Vector` or `Wide`.
template <class V, class T>
FXCAST_INLINE V load_as(const T* from) {
  if constexpr (std::is_same_v<V, Vector>)
    return load(from);
  else
    return load_wide(from);
}

// A position in a line of values, and how many lanes of the vector there lie inside the line.
struct Lanes {
  Index start, count;

  // Lanes outside the line are zero.
  template <class T>
  FXCAST_INLINE Vector load(const T* line, Index stride = 1) const {
    if (count == kLanes && stride == 1) return fxcast::load(line + start);
    T values[kLanes] = {};
    for (Index i = 0; i < kLanes; ++i)
      if (i < count) values[i] = line[(start + i) * stride];
    return fxcast::load(values);
  }

  template <class T>
  FXCAST_INLINE void store(T* line, Vector value) const {
    if (count == kLanes) return fxcast::store(line + start, value);
    T values[kLanes];
    fxcast::store(values, value);
    for (Index i = 0; i < kLanes; ++i)
      if (i < count) line[start + i] = values[i];
  }
};

// `body` is inlined twice, so that whole vectors pay nothing for the ragged end.
template <class Body>
__attribute__((flatten)) void for_vectors(Index size, Body body) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) body(Lanes{start, kLanes});
  if (start < size) body(Lanes{start, size - start});
}

}  // namespace fxcast
