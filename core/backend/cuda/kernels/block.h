// How a block's threads work together.
//
// A kernel is a series of `each_thread` phases with a barrier after each. Code between the phases
// is the same for all threads, and writes nothing. The tests compile the kernels for the host, with
// their own versions of the first few names here, in which a phase is a loop.
#pragma once

#include "backend/cuda/kernels/tables.h"

namespace plait::cuda {

#if defined(__CUDACC_RTC__)
#define PLAIT_KERNEL(name, Argument) \
  extern "C" __global__ void __launch_bounds__(threads) name(const Argument given)

inline u32 block_number() { return blockIdx.x; }

template <class Phase>
__forceinline__ void each_thread(Phase phase) {
  phase(threadIdx.x);
  __syncthreads();
}

// What each thread keeps from one phase to the next.
template <class T>
struct PerThread {
  T& operator[](u32) { return mine; }
  T mine;
};
#endif

template <class T>
__forceinline__ T smaller(T a, T b) {
  return b < a ? b : a;
}

// The last position from `low` to `high` whose key is at most `wanted`. Keys must not fall.
template <class Key>
__forceinline__ u32 last_up_to(u64 wanted, u32 low, u32 high, Key key) {
  while (low < high) {
    const u32 middle = high - (high - low) / 2;
    key(middle) <= wanted ? low = middle : high = middle - 1;
  }
  return low;
}

// This block's items, and its number among the blocks that they have.
struct Share {
  u32 item, count, block;
};

template <class Item>
__forceinline__ Share share_of(const Work<Item>& work) {
  const u32 block = block_number();
  if (!work.tasks) return {block / work.blocks_each, 1, block % work.blocks_each};
  const Task task = work.tasks[last_up_to(block, 0, work.task_count - 1,
                                          [&](u32 at) { return work.tasks[at].first_block; })];
  return {task.item, task.count, block - task.first_block};
}

inline float infinity() { return __int_as_float(0x7f800000); }

template <class Function>
__forceinline__ void with_type(Stored stored, Function function) {
  stored == Stored::float32 ? function(float{})
  : stored == Stored::int64 ? function(i64{})
                            : function(bool{});
}

// Calls visit(element) on one block's span of the `total` elements.
template <class Visit>
__forceinline__ void each_element(u32 block, u32 total, Visit visit) {
  const u32 first = block * block_span, count = smaller(total - first, block_span);
  each_thread([&](u32 thread) {
    for (u32 at = thread; at < count; at += threads) visit(first + at);
  });
}

// Calls visit(element, lane, thread) with `lanes` threads to an element. An element's threads are
// `threads / lanes` apart, and the first is lane 0.
template <class Visit>
__forceinline__ void each_lane(u32 block, u32 total, u32 lanes, Visit visit) {
  const u32 elements = threads / lanes, first = block * elements;
  each_thread([&](u32 thread) {
    if (thread % elements < total - first)
      visit(first + thread % elements, thread / elements, thread);
  });
}

// Folds term(0) ... term(count - 1) in a fixed order, and gives every thread the result.
template <class T, class Term, class Combine>
T fold(u32 count, T start, Term term, Combine combine) {
  constexpr u32 teams = 8;
  __shared__ T parts[threads], of_teams[teams];
  each_thread([&](u32 thread) {
    T part = start;
    for (u64 at = thread; at < count; at += threads) part = combine(part, term(u32(at)));
    parts[thread] = part;
  });
  each_thread([&](u32 thread) {
    if (thread >= teams) return;
    T part = start;
    for (u32 at = thread; at < threads; at += teams) part = combine(part, parts[at]);
    of_teams[thread] = part;
  });
  for (u32 team = 0; team < teams; ++team) start = combine(start, of_teams[team]);
  return start;
}

template <class Term>
double sum_of(u32 count, Term term) {
  return fold(count, 0.0, term, [](double a, double b) { return a + b; });
}

inline void complain(Complaint* to, Complaint what) {
  if (atomicCAS(&to->kind, u32(Complaint::none), what.kind) != Complaint::none) return;
  to->wraps = what.wraps, to->index = what.index, to->length = what.length;
}

// The place that indices[at] picks, or -1 after a complaint.
inline i64 checked_index(const void* indices, u32 at, u32 length, bool wraps, Complaint* to) {
  const i64 index = static_cast<const i64*>(indices)[at];
  const i64 place = wraps && index < 0 ? index + length : index;
  if (place >= 0 && place < length) return place;
  complain(to, {Complaint::bad_index, wraps, index, length});
  return -1;
}

}  // namespace plait::cuda
