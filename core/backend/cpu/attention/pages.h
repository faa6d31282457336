// Writing keys and values to pages. With `narrow`, the pages hold bfloat16.
#pragma once

#include "backend/cpu/attention/kernels.h"
#include "backend/cpu/kernels/simd.h"

namespace plait {
namespace {

using Head = Attention::Head;
constexpr size_t page_tokens = PageLayout::tokens;
constexpr uint32_t high_half = 0xffff0000;

PLAIT_INLINE size_t max(size_t a, size_t b) { return a > b ? a : b; }
PLAIT_INLINE float* page_of(const Head& head, size_t token) {
  return head.pages[token / page_tokens] + head.offset;
}
PLAIT_INLINE void prefetch(const float* from, size_t count) {
  for (size_t at = 0; at < count; at += line_floats) __builtin_prefetch(from + at);
}
// The room for a query or a key while it is prepared. It ends in zeros.
PLAIT_INLINE size_t staged_width(const PageLayout& layout) {
  return (layout.key_width + 31) / 32 * 32;
}

// The nearest bfloat16, in the high half of each word.
PLAIT_INLINE Bits rounded(Vec x) {
  const Bits bits = Bits(x);
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & high_half;
}

// Stores a vector as elements `at` and onward of an array of bfloat16.
PLAIT_INLINE void store_narrow(float* to, size_t at, Vec x) {
#if defined(__AVX512BF16__)
  const auto halves = _mm512_cvtneps_pbh(x);
#else
  using Halves = uint16_t __attribute__((vector_size(2 * lanes)));
  const Halves halves = __builtin_convertvector(rounded(x) >> 16, Halves);
#endif
  __builtin_memcpy(to + at / 2, &halves, sizeof halves);
}

// A product that is not fused with an addition, so that a rotation has the bits of `plait.rotary`.
PLAIT_INLINE Vec unfused(Vec product) {
#if defined(__AVX2__)
  asm("" : "+v"(product));
#else
  asm("" : "+m"(product));
#endif
  return product;
}

// Copies the query or key `x` of a row, turned to its position and scaled.
template <bool narrow>
PLAIT_INLINE void stage(const Head& head, const float* x, size_t row, float scale, float* to) {
  const size_t pairs = head.pairs, width = head.layout->key_width;
  const size_t room = staged_width(*head.layout);
  for (size_t at = width / lanes * lanes; at < room; at += lanes) FullVector{at}.store(to, Vec{});
  for_each_vector(pairs, [&](auto vector) {
    const Vec a = vector.load(x), b = vector.load(x + pairs);
    const Vec cosine = vector.load(head.cosines + row * pairs);
    const Vec sine = vector.load(head.sines + row * pairs);
    vector.store(to, (unfused(a * cosine) - unfused(b * sine)) * scale);
    vector.store(to + pairs, (unfused(b * cosine) + unfused(a * sine)) * scale);
  });
  for_each_vector(width - 2 * pairs, [&](auto vector) {
    vector.store(to + 2 * pairs, vector.load(x + 2 * pairs) * scale);
  });
  for (size_t at = 0; narrow && at < room; at += lanes) {
    store_narrow(to, at, FullVector{at}.load(to));
  }
}

// Here and below, nothing of another token is touched: another thread may be at work on it.
template <bool narrow>
void inherit(const Head& head) {
  const PageLayout& layout = *head.layout;
  const size_t count = head.held % page_tokens;
  const float* from = head.inherited + head.offset;
  float* to = page_of(head, head.held);
  for (size_t at = 0; at < layout.values_offset; at += page_tokens) {
    for_each_vector(count, [&](auto vector) { vector.store(to + at, vector.load(from + at)); });
  }
  from += layout.values_offset, to += layout.values_offset;
  const size_t whole = (narrow ? count / 2 : count) * layout.value_stride;
  __builtin_memcpy(to, from, whole * sizeof(float));
  for (size_t at = 0; narrow && count % 2 && at < layout.value_width; ++at) {
    __builtin_memcpy(to + whole + at, from + whole + at, sizeof(uint16_t));
  }
}

// Writes `count` keys, from appended row `row` on, which all go to one page.
template <bool narrow>
void append_keys(const Head& head, size_t row, size_t count, float* scratch) {
  const size_t words = head.layout->key_words;
  const size_t slot = (head.held + row) % page_tokens;
  float* to = page_of(head, head.held + row) + slot;
  const float* staged = head.keys.data + row * head.keys.stride;
  size_t stride = head.keys.stride;
  if (narrow || head.pairs > 0 || words % lanes != 0) {
    const size_t width = staged_width(*head.layout);
    for (size_t i = 0; i < count; ++i) {
      stage<narrow>(head, staged + i * stride, row + i, 1, scratch + i * width);
    }
    staged = scratch, stride = width;
  }
  if (slot > 0 || count < 3) {
    for (size_t i = 0; i < count; ++i) {
      for (size_t word = 0; word < words; ++word) {
        __builtin_memcpy(to + word * page_tokens + i, staged + i * stride + word, sizeof(float));
      }
    }
    return;
  }
  // The page is new, so the rest of it is nobody's yet.
  for (size_t first = 0; first < count; first += lanes) {
    for (size_t word = 0; word < words; word += lanes) {
      transpose_part(
          count - first, words - word,
          [&](size_t i) { return FullVector{word}.load(staged + (first + i) * stride); },
          [&](size_t j, Vec column) {
            FullVector{first}.store(to + (word + j) * page_tokens, column);
          });
    }
  }
}

template <bool narrow>
void append_values(const Head& head, size_t first, size_t count) {
  const PageLayout& layout = *head.layout;
  for (size_t row = first; row < first + count; ++row) {
    const size_t slot = (head.held + row) % page_tokens;
    const float* from = head.values.data + row * head.values.stride;
    float* to = page_of(head, head.held + row) + layout.values_offset +
                (narrow ? slot / 2 : slot) * layout.value_stride;
    for_each_vector(layout.value_width, [&](auto vector) {
      const FullVector whole{vector.at};
      const Vec x = vector.load(from);
      if (!narrow) return whole.store(to, x);
      if (slot % 2 == 0) return whole.store(to, Vec(rounded(x) >> 16));
      if (row > 0) return whole.store(to, Vec(Bits(whole.load(to)) | rounded(x)));
      const Bits bits = rounded(x);
      for (size_t lane = 0; lane < lanes; ++lane) {
        const auto half = uint16_t(bits[lane] >> 16);
        __builtin_memcpy(reinterpret_cast<char*>(to + vector.at + lane) + 2, &half, sizeof half);
      }
    });
  }
}

template <bool narrow>
void append(const Head& head, float* scratch) {
  if (head.inherited) inherit<narrow>(head);
  for (size_t row = 0, count; row < head.appended; row += count) {
    count = min(head.appended - row, page_tokens - (head.held + row) % page_tokens);
    for (size_t next = row + count; next < min(head.appended, row + count + page_tokens); ++next) {
      prefetch(head.keys.data + next * head.keys.stride, head.layout->key_width);
      prefetch(head.values.data + next * head.values.stride, head.layout->value_width);
    }
    append_keys<narrow>(head, row, count, scratch);
    append_values<narrow>(head, row, count);
  }
}

}  // namespace
}  // namespace plait
