#pragma once

#include <functional>

#include "backend/cuda/collisions.h"
#include "backend/cuda/kernels/tables.h"
#include "backend/cuda/staging.h"

namespace plait::cuda {

// One thread's queue of work on one card. Calls reach the driver in groups: `send` makes one upload
// and then all the launches. Other threads call only `send` and `follow` on it.
class Stream {
 public:
  // The most bytes that go through a stream's own pinned memory. Larger copies go straight, and
  // wait.
  static constexpr size_t most_staged = 1 << 20;

  explicit Stream(const Context& context);

  // Gives an address at which this evaluation's kernels can read a copy of the bytes.
  const std::byte* stage(const void* from, size_t bytes);
  template <class Table, class T = Table::value_type>
  const T* stage(const Table& table) {
    return reinterpret_cast<const T*>(stage(table.data(), table.size() * sizeof(T)));
  }

  template <class Argument>
  void launch(Kernel kernel, size_t blocks, const Argument& argument) {
    if (blocks > 0)
      enqueue([=, this, copy = argument]() mutable { launch_now(kernel, blocks, &copy); });
  }
  // Queues any call to the driver or to cuBLAS.
  void enqueue(std::function<void()> call);

  // Zeros, or staged bytes. Fills that follow each other share a launch.
  void fill(void* to, const std::byte* staged, size_t bytes);
  // Updates that follow each other share a launch too.
  void update(const UpdateWork& work);
  void copy(void* to, const void* from, size_t bytes);
  void upload(void* to, const void* from_host, size_t bytes);
  const std::byte* read(const void* from, size_t bytes);

  // `evaluation_ends` says that no later kernel will read what has been staged.
  void send(bool evaluation_ends = false);
  // Throws what a kernel has complained of.
  void wait();

  // From now on, other threads must put their work after all that is queued here.
  void publish() noexcept { published_ = queued_; }
  // Puts this stream's later work after all that `other` has published.
  void follow(Stream& other);

  // Null if the card has no room for cuBLAS.
  cublasContext* blas();
  // An empty one, for the thread's current command.
  Footprint& new_footprint() { return footprint_.clear(), footprint_; }
  Complaint* complaint() const { return complaint_; }

  const Context& context;

 private:
  void launch_now(Kernel kernel, size_t blocks, void* argument);
  void close_fills();
  void close_updates();
  void copy_directly(void* to, const void* from, size_t bytes);

  CUstream_st* const stream_;
  CUevent_st* event_;
  cublasContext* blas_ = nullptr;
  std::byte* inbox_;  // Pinned, like the complaint, so that kernels can write where the host reads.
  Complaint* complaint_;
  std::vector<std::byte> large_read_;
  Footprint footprint_;
  uint64_t queued_ = 0;
  std::atomic<uint64_t> published_{0};
  std::unordered_map<const Stream*, uint64_t> followed_;

  std::mutex mutex_;  // Guards the rest.
  Staging staging_;
  std::vector<std::function<void()>> calls_;
  std::vector<FillItem> fills_;
  Footprint filled_;
  Updates updates_{};
  std::string failure_;  // Why work has been lost. The stream is then of no more use.
};

}  // namespace plait::cuda
