#pragma once

#include "backend/cuda/expressions.h"
#include "backend/cuda/tasks.h"
#include "backend/device.h"

namespace plait::cuda {

// One GPU. Each thread queues its commands on a stream of its own.
//
// Streams are ordered only where the host's threads may have met. A thread publishes its queue at
// the end of an evaluation, when it frees memory, and after a command on something that threads
// share. Before each command, and when it takes scratch memory, a stream follows what the others
// have published.
class CudaDevice final : public Device {
 public:
  CudaDevice(std::string name, size_t number, size_t ordinal, const Toolkit& toolkit);

  const std::shared_ptr<Pool>& pool() override { return pool_; }
  // Launches cost far more than memory does, so everything waits for the largest batch.
  Policy policy() const override {
    return {.save_launches = true, .rows_per_weight_gradient = 1 << 14};
  }

  void submit(const Map&) override;
  void submit(const Copy&) override;
  void submit(const Gather&) override;
  void submit(const Sum&) override;
  void submit(const Reduce&) override;
  void submit(const Sort&) override;
  void submit(const Scan&) override;
  void submit(const Normalize&) override;
  void submit(const Product&) override;
  void submit(const Update&) override;
  void measure(const SumSquares&) override;

  void zero(void* to, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void upload(void* to, const void* from_host, size_t bytes) override;
  const std::byte* stage(const void* on_host, size_t bytes) override;
  const std::byte* read(const void* from, size_t bytes) override;
  void wait() override;
  void flush() noexcept override;

  // The calling thread's stream and scratch memory, for the length of one command.
  class Turn {
   public:
    explicit Turn(CudaDevice& card);
    ~Turn();
    Turn(const Turn&) = delete;

    // Room for the command's own results. The pool has it back as soon as the command is queued.
    template <class T = float>
    T* scratch(size_t count) {
      return reinterpret_cast<T*>(scratch_bytes(count * sizeof(T)));
    }

    Stream& stream;

   private:
    void follow_others();
    std::byte* scratch_bytes(size_t bytes);

    CudaDevice& card_;
    std::vector<Block> blocks_;
    size_t used_ = 0;  // Of the last block.
  };

 private:
  class Memory;

  Stream& own_stream();
  void publish() noexcept;
  void wait_for_all_threads();

  const Context context_;
  CompiledExpressions expressions_;
  std::mutex mutex_;  // Guards these two lists.
  std::vector<std::unique_ptr<Stream>> streams_;
  std::vector<Stream*> spare_streams_;  // Their threads have ended.
  std::atomic<bool> has_several_streams_{false};
  std::shared_ptr<Pool> pool_;
};

}  // namespace plait::cuda
