#pragma once

#include "backend/cpu/kernels/kernels.h"
#include "backend/device.h"

namespace plait {

// The host's own back end. Threads split a command by its results, so that their number never
// changes a sum.
class CpuDevice final : public Device {
 public:
  const std::shared_ptr<Pool>& pool() override { return default_pool(); }
  // With 256 rows a product runs at full speed, and waiting for more only holds memory.
  Policy policy() const override {
    return {.save_launches = false, .rows_per_weight_gradient = 256};
  }

  void submit(const Map&) override;
  bool has_lstm_cells() const override { return true; }
  void submit(const LstmCells&) override;
  void submit(const Copy&) override;
  void submit(const Gather&) override;
  void submit(const Sum&) override;
  void submit(const Reduce&) override;
  void submit(const Sort&) override;
  void submit(const Scan&) override;
  void submit(const Normalize&) override;
  void submit(const Product&) override;
  Ticket start(const Product&, Ticket earlier) override;
  void submit(const Attention&) override;
  void submit(const Update&) override;
  void measure(const SumSquares&) override;

  void zero(void* to, size_t bytes) override;
  void copy(void* to, const void* from, size_t bytes) override;
  void upload(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
  const std::byte* stage(const void* from, size_t bytes) override { return read(from, bytes); }
  const std::byte* read(const void* from, size_t) override {
    return static_cast<const std::byte*>(from);
  }
  void wait() override {}
};

// The calling thread's `scratch_floats` of working memory.
float* scratch();

// The parts of Product and Gather commands that are in a narrow format.
void multiply_narrow(const Gemm& product, const Product::Group& group);
void decode_rows(const Gather::Item& item);

}  // namespace plait
