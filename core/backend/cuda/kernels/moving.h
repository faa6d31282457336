// Kernels that move elements, or add them to other places.
#pragma once

#include "backend/cuda/kernels/block.h"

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

// One lane's share of an element's sum. Lanes take turns at addends, or at repeats if those are
// few.
inline double lane_sum(const SumItem& item, u32 element, u32 lane) {
  const bool by_addends = item.count >= item.lanes;
  double total = item.count > 0 && item.addends[0].repeats > 0 ? -0.0 : 0.0;  // Copies keep -0.
  for (u32 at = by_addends ? lane : 0; at < item.count; at += by_addends ? item.lanes : 1) {
    const Addend addend = item.addends[at];
    const float* from =
        element_of(static_cast<const float*>(addend.from), addend, element, item.width);
    for (i64 k = by_addends ? 0 : lane; k < addend.repeats; k += by_addends ? 1 : item.lanes) {
      total += from[k * addend.repeat_stride];
    }
  }
  return total;
}

PLAIT_KERNEL(sum, Work<SumItem>) {
  __shared__ double parts[threads];
  const Task task = given.tasks[block_number()];
  const SumItem item = given.items[task.item];
  const u32 size = item.rows * item.width;
  const auto store = [&](u32 element, double total) {
    float& to = *element_of(static_cast<float*>(item.to), item, element, item.width);
    to = float(item.add ? to + total : total);
  };
  if (item.stored != Stored::float32) {
    with_type(item.stored, [&](auto sample) {
      using T = decltype(sample);
      const Addend addend = item.addends[0];
      each_element(task.first, size, [&](u32 element) {
        *element_of(static_cast<T*>(item.to), item, element, item.width) =
            *element_of(static_cast<const T*>(addend.from), addend, element, item.width);
      });
    });
  } else if (item.lanes == 1) {
    each_element(task.first, size,
                 [&](u32 element) { store(element, lane_sum(item, element, 0)); });
  } else {
    each_lane(task.first, size, item.lanes, [&](u32 element, u32 lane, u32 thread) {
      parts[thread] = lane_sum(item, element, lane);
    });
    each_lane(task.first, size, item.lanes, [&](u32 element, u32 lane, u32 thread) {
      if (lane > 0) return;
      double total = 0;
      for (u32 at = thread; at < threads; at += threads / item.lanes) total += parts[at];
      store(element, total);
    });
  }
}

// An element is one of `picked`.
PLAIT_KERNEL(gather, Work<GatherItem>) {
  const Task task = given.tasks[block_number()];
  const GatherItem item = given.items[task.item];
  const Extents extents = item.extents;
  each_element(task.first, extents.outer * item.count * extents.inner, [&](u32 element) {
    const u32 entry = element / extents.inner;
    const i64 place = checked_index(item.indices, item.by_element ? element : entry % item.count,
                                    extents.length, item.wraps, given.complaint);
    if (place < 0) return;
    const u64 from = (u64(entry / item.count) * extents.length + place) * extents.inner +
                     element % extents.inner;
    with_type(item.stored, [&](auto sample) {
      using T = decltype(sample);
      static_cast<T*>(item.picked)[element] = static_cast<const T*>(item.whole)[from];
    });
  });
}

// Each thread owns a line of `whole`, so repeated indices add in order.
template <class T>
void scatter_lines(const GatherItem& item, u32 first, Complaint* complaint) {
  const Extents extents = item.extents;
  each_lane(first, extents.outer * extents.inner, 1, [&](u32 line, u32, u32) {
    const u64 group = line / extents.inner, column = line % extents.inner;
    T* whole = static_cast<T*>(item.whole) + group * extents.length * extents.inner + column;
    for (u32 at = 0; at < item.count; ++at) {
      const u32 element = u32((group * item.count + at) * extents.inner + column);
      const i64 place = checked_index(item.indices, item.by_element ? element : at, extents.length,
                                      item.wraps, complaint);
      if (place >= 0) whole[place * extents.inner] += static_cast<const T*>(item.picked)[element];
    }
  });
}

PLAIT_KERNEL(scatter, Work<GatherItem>) {
  const Task task = given.tasks[block_number()];
  for (u32 number = task.item; number < task.item + task.count; ++number) {
    const GatherItem item = given.items[number];
    item.stored == Stored::float32 ? scatter_lines<float>(item, task.first, given.complaint)
                                   : scatter_lines<u64>(item, task.first, given.complaint);
  }
}

}  // namespace plait::cuda
