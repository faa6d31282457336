// Kernels that move elements, or add them to other places.
#pragma once

#include "backend/cuda/kernels/bfloat16.h"

namespace plait::cuda {

template <class T>
void fill_with(const FillItem& item) {
  each_thread([&](u32 thread) {
    for (u32 at = thread; at < item.bytes / sizeof(T); at += threads) {
      reinterpret_cast<T*>(item.to)[at] = item.from ? reinterpret_cast<const T*>(item.from)[at] : 0;
    }
  });
}

// It has a block for each item, and no tasks.
PLAIT_KERNEL(fill, Work<FillItem>) {
  const FillItem item = given.items[block_number()];
  const bool in_words = (u64(item.to) | u64(item.from) | item.bytes) % sizeof(u32) == 0;
  in_words ? fill_with<u32>(item) : fill_with<char>(item);
}

template <class T, class Strided>
T* element_of(T* data, const Strided& strides, u32 element, u32 width) {
  return data + i64(element / width) * strides.row_stride + i64(element % width) * strides.step;
}

// One lane's share of an element's sum. Lanes take turns at the terms, however addends group them.
inline double lane_sum(const SumItem& item, const Addend* addends, u32 element, u32 lane) {
  constexpr u32 together = 8;  // Loads that wait for memory at the same time.
  const u64 lanes = item.lanes;
  double total = item.terms > 0 ? -0.0 : 0.0;  // Copies keep -0.
  u32 at = 0;
  for (u64 term = lane; term < item.terms;) {
    at = item.terms == item.count
             ? u32(term)
             : last_up_to(term, at, smaller(at + u32(lanes), item.count - 1),
                          [&](u32 other) { return addends[other].first_term; });
    const Addend addend = addends[at];
    const float* from =
        element_of(static_cast<const float*>(addend.from), addend, element, item.width);
    const auto load = [&](u64 k) {
      return from[i64(k - addend.first_term) * addend.repeat_stride];
    };
    const u64 end = addend.first_term + addend.repeats;
    for (; term + (together - 1) * lanes < end; term += together * lanes) {
      float loaded[together];
      for (u32 k = 0; k < together; ++k) loaded[k] = load(term + k * lanes);
      for (u32 k = 0; k < together; ++k) total += loaded[k];
    }
    for (; term < end; term += lanes) total += load(term);
  }
  return total;
}

PLAIT_KERNEL(sum, SumWork) {
  __shared__ double parts[threads];
  const Share share = share_of(given.work);
  const SumItem item = given.work.items[share.item];
  const Addend* addends = given.addends + item.first_addend;
  const u32 size = item.rows * item.width;
  const auto store = [&](u32 element, double total) {
    float& to = *element_of(static_cast<float*>(item.to), item, element, item.width);
    const float sum = float(item.add ? to + total : total);
    to = item.in_bfloat16 ? nearest_bfloat16(sum) : sum;
  };
  if (item.stored != Stored::float32) {
    with_type(item.stored, [&](auto sample) {
      using T = decltype(sample);
      const Addend addend = addends[0];
      each_element(share.block, size, [&](u32 element) {
        *element_of(static_cast<T*>(item.to), item, element, item.width) =
            *element_of(static_cast<const T*>(addend.from), addend, element, item.width);
      });
    });
  } else if (item.lanes == 1) {
    each_element(share.block, size,
                 [&](u32 element) { store(element, lane_sum(item, addends, element, 0)); });
  } else {
    each_lane(share.block, size, item.lanes, [&](u32 element, u32 lane, u32 thread) {
      parts[thread] = lane_sum(item, addends, element, lane);
    });
    each_lane(share.block, size, item.lanes, [&](u32 element, u32 lane, u32 thread) {
      if (lane > 0) return;
      double total = 0;
      for (u32 at = thread; at < threads; at += threads / item.lanes) total += parts[at];
      store(element, total);
    });
  }
}

// An element is one of `picked`.
PLAIT_KERNEL(gather, Work<GatherItem>) {
  const Share share = share_of(given);
  const GatherItem item = given.items[share.item];
  const Extents extents = item.extents;
  each_element(share.block, extents.outer * item.count * extents.inner, [&](u32 element) {
    const u32 entry = element / extents.inner;
    const i64 place =
        !item.indices ? entry
                      : checked_index(item.indices, item.by_element ? element : entry % item.count,
                                      extents.length, item.wraps, given.complaint);
    if (place < 0) return;
    if (item.narrow) {
      const NarrowView table(item.whole, extents.length, extents.inner, false);
      static_cast<float*>(item.picked)[element] = table.at(u32(place), element % extents.inner);
      return;
    }
    const u64 from = (u64(entry / item.count) * extents.length + place) * extents.inner +
                     element % extents.inner;
    with_type(item.stored, [&](auto sample) {
      using T = decltype(sample);
      static_cast<T*>(item.picked)[element] = static_cast<const T*>(item.whole)[from];
    });
  });
}

// Each thread owns a line of one copy of `whole`, so repeated indices add in order.
template <class T>
void scatter_lines(const GatherItem& item, u32 block, Complaint* complaint) {
  const Extents extents = item.extents;
  each_lane(block, item.stretches * extents.outer * extents.inner, 1, [&](u32 line, u32, u32) {
    const u64 row = line / extents.inner, column = line % extents.inner;
    const u64 stretch = row / extents.outer, group = row % extents.outer;
    T* whole = static_cast<T*>(item.whole) + row * extents.length * extents.inner + column;
    const u32 end = u32(item.count * (stretch + 1) / item.stretches);
    for (u32 at = u32(item.count * stretch / item.stretches); at < end; ++at) {
      const u32 element = u32((group * item.count + at) * extents.inner + column);
      const i64 place = checked_index(item.indices, item.by_element ? element : at, extents.length,
                                      item.wraps, complaint);
      if (place >= 0) whole[place * extents.inner] += static_cast<const T*>(item.picked)[element];
    }
  });
}

PLAIT_KERNEL(scatter, Work<GatherItem>) {
  const Share share = share_of(given);
  for (u32 number = share.item; number < share.item + share.count; ++number) {
    const GatherItem item = given.items[number];
    item.stored == Stored::float32 ? scatter_lines<float>(item, share.block, given.complaint)
                                   : scatter_lines<u64>(item, share.block, given.complaint);
  }
}

}  // namespace plait::cuda
