#include "backend/cuda/stream.h"

#include <utility>

#include "backend/commands.h"
#include "base/error.h"

namespace plait::cuda {
namespace {

CUstream_st* create_stream(const Context& context) {
  const Context::Current current(context);
  CUstream_st* stream;
  check(driver().cuStreamCreate(&stream, stream_non_blocking), "make a stream");
  return stream;
}

void cut_into_fills(std::vector<FillItem>& fills, void* to, const void* from, size_t bytes) {
  for (size_t at = 0; at < bytes; at += FillItem::most_bytes) {
    fills.emplace_back(static_cast<char*>(to) + at,
                       from ? static_cast<const char*>(from) + at : nullptr,
                       u32(std::min<size_t>(bytes - at, FillItem::most_bytes)));
  }
}

void throw_complaint(const Complaint& complaint) {
  const int64_t index = complaint.index;
  switch (complaint.kind) {
    case Complaint::bad_index:
      return check_indices({&index, 1}, complaint.length, complaint.wraps);
    case Complaint::zero_divisor:
      refuse_zero_divisor();
    case Complaint::too_large:
      refuse_conversion_to_int64();
    case Complaint::bad_power:
      refuse_integer_power();
  }
}

}  // namespace

Stream::Stream(const Context& context)
    : context(context), stream_(create_stream(context)), staging_(context, stream_) {
  const Context::Current current(context);
  check(driver().cuEventCreate(&event_, event_without_timing), "make an event");
  inbox_ = context.allocate_pinned(most_staged + sizeof(Complaint));
  complaint_ = std::construct_at(reinterpret_cast<Complaint*>(inbox_ + most_staged));
}

const std::byte* Stream::stage(const void* from, size_t bytes) {
  std::lock_guard lock(mutex_);
  return staging_.add(from, bytes);
}

void Stream::enqueue(std::function<void()> call) {
  constexpr size_t calls_per_upload = 32;
  std::unique_lock lock(mutex_);
  close_fills();
  close_updates();
  calls_.push_back(std::move(call));
  ++queued_;
  if (calls_.size() < calls_per_upload) return;
  lock.unlock();
  send();  // So that the card works while the host goes on.
}

void Stream::launch_now(Kernel kernel, size_t blocks, void* argument) {
  check(driver().cuLaunchKernel(kernel, unsigned(blocks), 1, 1, threads, 1, 1, 0, stream_,
                                &argument, nullptr),
        "launch a kernel");
}

void Stream::fill(void* to, const std::byte* staged, size_t bytes) {
  if (bytes == 0) return;
  std::lock_guard lock(mutex_);
  close_updates();
  // Memory may have been freed and handed out again since an earlier fill, which must then go
  // first.
  if (!filled_.claim(to, bytes)) close_fills(), filled_.clear(), filled_.claim(to, bytes);
  cut_into_fills(fills_, to, staged, bytes);
  ++queued_;
}

void Stream::close_fills() {
  if (fills_.empty()) return;
  Work<FillItem> work{reinterpret_cast<const FillItem*>(
      staging_.add(fills_.data(), fills_.size() * sizeof(FillItem)))};
  calls_.push_back([work, this, blocks = fills_.size()]() mutable {
    launch_now(context.kernels.fill, blocks, &work);
  });
  fills_.clear();
  filled_.clear();
}

void Stream::update(const UpdateWork& work) {
  if (work.count == 0) return;
  std::lock_guard lock(mutex_);
  close_fills();
  const auto must_go_first = [&](const UpdateWork& earlier) {
    return earlier.updated == work.weights || earlier.updated == work.gradient ||
           earlier.updated == work.updated || earlier.weights == work.updated ||
           earlier.gradient == work.updated;
  };
  if (updates_.count == Updates::most ||
      std::any_of(updates_.items, updates_.items + updates_.count, must_go_first)) {
    close_updates();
  }
  const u32 at = updates_.count++, blocks = (work.count - 1) / block_span + 1;
  updates_.items[at] = work;
  updates_.end_block[at] = (at == 0 ? 0 : updates_.end_block[at - 1]) + blocks;
  ++queued_;
}

void Stream::close_updates() {
  if (updates_.count == 0) return;
  calls_.push_back([updates = updates_, this]() mutable {
    launch_now(context.kernels.update, updates.end_block[updates.count - 1], &updates);
  });
  updates_.count = 0;
}

void Stream::copy(void* to, const void* from, size_t bytes) {
  std::vector<FillItem> fills;
  cut_into_fills(fills, to, from, bytes);
  launch(context.kernels.fill, fills.size(), Work<FillItem>{stage(fills)});
}

// The driver orders a copy that involves pageable memory only loosely, hence both waits.
void Stream::copy_directly(void* to, const void* from, size_t bytes) {
  wait();
  const Context::Current current(context);
  check(driver().cuMemcpyAsync(Address(to), Address(from), bytes, stream_), "copy");
  wait();
}

void Stream::upload(void* to, const void* from_host, size_t bytes) {
  bytes > most_staged ? copy_directly(to, from_host, bytes)
                      : fill(to, stage(from_host, bytes), bytes);
}

const std::byte* Stream::read(const void* from, size_t bytes) {
  large_read_ = std::vector<std::byte>(bytes > most_staged ? bytes : 0);
  if (bytes > most_staged) {
    copy_directly(large_read_.data(), from, bytes);
    return large_read_.data();
  }
  copy(inbox_, from, bytes);
  wait();
  return inbox_;
}

void Stream::send(bool evaluation_ends) {
  std::lock_guard lock(mutex_);
  if (!failure_.empty()) fail(Fault::state, failure_, "; the GPU's work is lost, so start again");
  close_fills();
  close_updates();
  try {
    const Context::Current current(context);
    if (!calls_.empty() || evaluation_ends) staging_.upload();
    for (const auto& call : calls_) call();
    calls_.clear();
    if (evaluation_ends) staging_.retire();
  } catch (const Error& error) {
    failure_ = error.what();
    throw;
  }
}

void Stream::wait() {
  send();
  const Context::Current current(context);
  check(driver().cuStreamSynchronize(stream_), "finish its work");
  throw_complaint(std::exchange(*complaint_, {}));
}

void Stream::follow(Stream& other) {
  const uint64_t published = other.published_;
  uint64_t& followed = followed_[&other];
  if (followed == published) return;
  other.send();
  const Context::Current current(context);
  check(driver().cuEventRecord(event_, other.stream_), "record an event");
  check(driver().cuStreamWaitEvent(stream_, event_, 0), "order two streams");
  followed = published;
}

cublasContext* Stream::blas() {
  if (blas_) return blas_;
  const Context::Current current(context);
  cublasContext* created;
  int status = context.toolkit.cublasCreate_v2(&created);
  // Short of memory, it may give either of these.
  if (status == blas_out_of_memory || status == blas_not_started) return nullptr;
  if (status == 0) status = context.toolkit.cublasSetStream_v2(created, stream_);
  if (status != 0) fail(Fault::state, "cuBLAS could not start: status ", status);
  return blas_ = created;
}

}  // namespace plait::cuda
