// Attention commands: which kernels to use, and how to share the work among threads.
#include <string_view>

#include "backend/cpu/attention/kernels.h"
#include "backend/cpu/device.h"

namespace plait {

extern const AttentionKernels attention_baseline[], attention_avx2[], attention_avx512[],
    attention_avx512_bf16[];

namespace {

const AttentionKernels* attention_table(Precision precision) {
#if defined(__x86_64__)
  const std::string_view allowed = kernels().instruction_set;
  if (allowed == "avx2") return attention_avx2;
  if (allowed == "avx512") {
    const bool pairs = precision == Precision::bfloat16 && __builtin_cpu_supports("avx512bf16");
    return pairs ? attention_avx512_bf16 : attention_avx512;
  }
#endif
  return attention_baseline;
}

const AttentionKernels& kernels_for(const Attention::Head& head) {
  static const AttentionKernels chosen[] = {attention_table(Precision::float32)[0],
                                            attention_table(Precision::bfloat16)[1]};
  return chosen[head.layout->precision == Precision::bfloat16];
}

void attend_in_turn(std::span<const Attention::Head> heads, float* room) {
  for (const Attention::Head& head : heads) {
    kernels_for(head).append(head, room);
    kernels_for(head).attend(head, 0, 1, &head == &heads.back() ? nullptr : &head + 1, room);
  }
}

}  // namespace

void CpuDevice::submit(const Attention& command) {
  // With fewer rows than this, fetching the pages takes longer than multiplying by them.
  constexpr size_t least_rows = 8;
  const std::span<const Attention::Head> heads = command.heads;
  size_t work = 0, most_rows = 0, room = 0;
  for (const Attention::Head& head : heads) {
    const size_t rows = head.query_count * head.group;
    const size_t keys = rows ? head.held + head.appended : head.appended;
    work += std::max(rows, least_rows) * keys * (head.layout->key_width + head.layout->value_width);
    most_rows = std::max(most_rows, rows);
    room = std::max(room, kernels_for(head).scratch_floats(*head.layout));
  }
  if (room > scratch_floats) {
    return attend_in_turn(heads, pool()->allocate(room * sizeof(float)).data<float>());
  }
  const size_t threads = threads_for(work), wanted = 4 * threads;
  if (threads == 1) return attend_in_turn(heads, scratch());
  if (heads.size() >= wanted || most_rows <= AttentionKernels::panel_rows) {
    const size_t parts = std::min(heads.size(), wanted);
    return run_tasks(parts, threads, [&](size_t part) {
      const size_t begin = heads.size() * part / parts, end = heads.size() * (part + 1) / parts;
      attend_in_turn(heads.subspan(begin, end - begin), scratch());
    });
  }
  // Threads take a head's panels in turn, since later causal queries have more to do.
  run_tasks(heads.size(), threads,
            [&](size_t at) { kernels_for(heads[at]).append(heads[at], scratch()); });
  run_tasks(heads.size() * threads, threads, [&](size_t task) {
    const Attention::Head& head = heads[task / threads];
    kernels_for(head).attend(head, task % threads, threads, nullptr, scratch());
  });
}

}  // namespace plait
