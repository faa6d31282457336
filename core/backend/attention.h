// The command for attention, and the pages in which it keeps keys and values.
#pragma once

#include "backend/commands.h"

namespace plait {

// How a page holds one head's keys and values for some consecutive tokens. It is counted in words
// of 32 bits, each of which is a float32 or two bfloat16.
//
// The keys come first, with a row for each word of a key and a column for each token. The values
// follow, with a row for each token, or in bfloat16 for each two, whose elements share words.
struct PageLayout {
  static constexpr size_t tokens = 16;

  PageLayout(size_t key_width, size_t value_width, Precision precision)
      : precision(precision), key_width(key_width), value_width(value_width) {
    const size_t per_word = precision == Precision::float32 ? 1 : 2;
    key_words = (key_width + per_word - 1) / per_word;
    value_stride = (value_width + 15) / 16 * 16;
    values_offset = key_words * tokens;
    words = values_offset + tokens / per_word * value_stride;
  }
  static size_t pages_for(size_t length) { return (length + tokens - 1) / tokens; }

  Precision precision;
  size_t key_width, value_width;
  size_t key_words, value_stride, values_offset, words;
};

// How far from its own place a query sees. The last query is at the last key.
struct Reach {
  static constexpr size_t unlimited = size_t{1} << 40;

  // A window of zero is none.
  Reach(bool causal, size_t window)
      : before(window ? std::min(window - 1, unlimited) : unlimited), after(causal ? 0 : before) {}

  size_t before, after;
};

// Numbers that broadcast to (heads, queries, keys). A stride is zero along an axis that repeats.
struct BiasStrides {
  size_t head = 0, query = 0, key = 0;
};

// Appends keys and values to pages, and then gives softmax(scale * queries * keys^T + bias) *
// values over all that those hold. A query that sees no key gets zeros.
//
// A row's bits depend only on its query, and on the keys and values that it sees.
struct Attention {
  template <class T>
  struct Rows {
    T* data;
    size_t stride;
  };
  // One head of keys and values, with the group of heads of queries that attend to it.
  struct Head {
    const PageLayout* layout;
    float* const* pages;
    size_t offset;           // Of this head's part of each page.
    const float* inherited;  // If given, the held tokens of an unfilled page are copied from here.
    size_t held, appended;   // Tokens.
    Rows<const float> keys, values;

    size_t query_count, group;  // A row of queries or results has the group's heads side by side.
    Rows<const float> queries;
    Rows<float> results;
    float scale;
    Reach reach;
    const float* bias = nullptr;  // Minus infinity hides a key.
    BiasStrides bias_strides = {};

    // Rotary positions, with a row for each query and appended key. Element i turns with element
    // i + pairs.
    size_t pairs = 0;
    const float *cosines = nullptr, *sines = nullptr;
  };

  void clear() { heads.clear(); }

  std::vector<Head> heads;
};

}  // namespace plait
