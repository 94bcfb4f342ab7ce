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
#ifdef __clang__
#define FXCAST_OUT_OF_LINE inline __attribute__((noinline))
#else  // g++ would compile a copy for each constant argument.
#define FXCAST_OUT_OF_LINE inline __attribute__((noinline, noclone))
#endif
#define FXCAST_UNROLL _Pragma("GCC unroll 16")

namespace fxcast {

using Index = int64_t;
enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

// `FXCAST_LANES=16` gives the portable build the shapes of AVX-512, to test them on any CPU.
#if defined(FXCAST_LANES)
constexpr Index kLanes = FXCAST_LANES;
#elif defined(__AVX512F__)
constexpr Index kLanes = 16;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
#else
constexpr Index kLanes = 4;
#endif

// Whether it has AVX-512's shapes: a vector is a whole panel, and there are 32 registers.
constexpr bool kIsWide = kLanes == 16;

// Whether half values load as fast as float32 ones.
constexpr bool kWideningIsFree = kLanes > 4;

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef int32_t Mask __attribute__((vector_size(4 * kLanes)));

struct Range {
  Index start, size;
  Index end() const { return start + size; }
};

constexpr Index ceil_div(Index value, Index unit) { return (value + unit - 1) / unit; }
constexpr Index round_up(Index value, Index unit) { return ceil_div(value, unit) * unit; }

FXCAST_INLINE Vector splat(float value) { return value - Vector{}; }

template <class V>
FXCAST_INLINE V select(Mask mask, V yes, V no) {
  return mask ? yes : no;
}

// Keeps a loaded value in a register. g++ would load it again for each of a few uses.
template <class V>
FXCAST_INLINE V held(V value) {
#ifdef __AVX2__
  asm("" : "+v"(value));
#endif
  return value;
}

FXCAST_INLINE Vector load(const float* from) { return *(const Unaligned*)from; }
FXCAST_INLINE void store(float* to, Vector value) { *(Unaligned*)to = value; }

#if defined(__AVX512F__)

// Instructions without a mask compile to the same code, with false warnings from g++ 12.
constexpr __mmask16 kAllLanes = 0xffff;

FXCAST_INLINE Bits load_bits(const void* from) {
  return (Bits)_mm512_maskz_cvtepu16_epi32(kAllLanes, _mm256_loadu_si256((const __m256i*)from));
}

FXCAST_INLINE void store_bits(void* to, Bits bits) {
  _mm256_storeu_si256((__m256i*)to, _mm512_maskz_cvtepi32_epi16(kAllLanes, (__m512i)bits));
}

FXCAST_INLINE Vector load(const Float16* from) {
  return _mm512_maskz_cvtph_ps(kAllLanes, _mm256_loadu_si256((const __m256i*)from));
}

FXCAST_INLINE void store(Float16* to, Vector value) {
  _mm256_storeu_si256((__m256i*)to,
                      _mm512_maskz_cvtps_ph(kAllLanes, value, _MM_FROUND_TO_NEAREST_INT));
}

// NaN stays NaN, because these instructions return their second operand when either is one.
FXCAST_INLINE Vector clamp(Vector value, float low, float high) {
  return _mm512_maskz_min_ps(kAllLanes, splat(high),
                             _mm512_maskz_max_ps(kAllLanes, splat(low), value));
}

#elif defined(__AVX2__)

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

FXCAST_INLINE Vector clamp(Vector value, float low, float high) {
  return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), value));
}

#else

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

#endif

FXCAST_INLINE Vector load(const BFloat16* from) { return (Vector)(load_bits(from) << 16); }

// In the low half of each lane.
FXCAST_INLINE Bits bfloat16_bits(Vector value) {
  Bits bits = (Bits)value;
  Bits nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return select(value != value, Bits{} + 0x7fc0, nearest_even);
}

FXCAST_INLINE void store(BFloat16* to, Vector value) { store_bits(to, bfloat16_bits(value)); }

// Out of line, since a copy at each use would double the size of the library.
template <class T>
FXCAST_OUT_OF_LINE Vector gather(const T* from, Index count, Index stride) {
  T values[kLanes] = {};
  for (Index i = 0; i < count; ++i) values[i] = from[i * stride];
  return load(values);
}

// The first `count` lanes, touching no memory beyond them. The others load as zero.
#ifdef __AVX512F__

FXCAST_INLINE __mmask16 first_lanes(Index count) { return (1u << count) - 1; }

template <class T>
FXCAST_INLINE Vector load_first(const T* from, Index count) {
  if constexpr (std::is_same_v<T, float>) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
  } else {
    const __m256i values = _mm256_maskz_loadu_epi16(first_lanes(count), from);
    return load((const T*)&values);
  }
}

template <class T>
FXCAST_INLINE void store_first(T* to, Index count, Vector value) {
  if constexpr (std::is_same_v<T, float>) {
    _mm512_mask_storeu_ps(to, first_lanes(count), value);
  } else {
    __m256i values;
    store((T*)&values, value);
    _mm256_mask_storeu_epi16(to, first_lanes(count), values);
  }
}

#else

template <class T>
FXCAST_INLINE Vector load_first(const T* from, Index count) {
  return gather(from, count, 1);
}

template <class T>
FXCAST_OUT_OF_LINE void store_first(T* to, Index count, Vector value) {
  T values[kLanes];
  store(values, value);
  FXCAST_UNROLL
  for (Index i = 0; i < kLanes; ++i)
    if (i < count) to[i] = values[i];
}

#ifdef __AVX2__

FXCAST_INLINE __m256i first_lanes(Index count) {
  return (__m256i)(Mask{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count));
}

FXCAST_INLINE Vector load_first(const float* from, Index count) {
  return _mm256_maskload_ps(from, first_lanes(count));
}

FXCAST_INLINE void store_first(float* to, Index count, Vector value) {
  _mm256_maskstore_ps(to, first_lanes(count), value);
}

#endif
#endif

// A position in a line of values, and how many lanes of the vector there lie inside the line.
struct Lanes {
  Index start, count;

  // Lanes outside the line are zero.
  template <class T>
  FXCAST_INLINE Vector load(const T* line, Index stride = 1) const {
    if (stride != 1) return gather(line + start * stride, count, stride);
    return count == kLanes ? fxcast::load(line + start) : load_first(line + start, count);
  }

  template <class T>
  FXCAST_INLINE void store(T* line, Vector value) const {
    count == kLanes ? fxcast::store(line + start, value) : store_first(line + start, count, value);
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
