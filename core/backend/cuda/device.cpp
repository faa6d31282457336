// Opening a card, its memory, and the order among its streams.
#include "backend/cuda/device.h"

#include <utility>

#include "backend/cuda/open.h"
#include "base/error.h"
#include "base/process.h"

namespace plait::cuda {
namespace {

// By device number.
thread_local Stream* own_streams[most_devices];

}  // namespace

// A tier of the card's pools: its own memory, or the host's pinned memory, which it can reach too.
class CudaDevice::Memory final : public SystemAllocator {
 public:
  Memory(CudaDevice& card, bool pinned) : card_(card), pinned_(pinned) {}

  std::byte* allocate(size_t bytes) override {
    return pinned_ ? card_.context_.allocate_pinned(bytes) : card_.context_.allocate_on_card(bytes);
  }

  void release(std::byte* address, size_t) noexcept override try {
    const Context::Current current(card_.context_);
    card_.wait_for_all_threads();
    pinned_ ? driver().cuMemFreeHost(address) : driver().cuMemFree_v2(Address(address));
  } catch (const std::exception&) {
    // After a fork or a fault the memory cannot be freed, and goes with the process.
  }

  size_t device_number() const override { return card_.number; }
  void before_reuse() noexcept override { card_.publish(); }

 private:
  CudaDevice& card_;
  bool pinned_;
};

// Freeing a chunk waits for the card, and a block that is larger than a chunk is freed at once. So
// chunks are larger here than on the host.
CudaDevice::CudaDevice(std::string name, size_t number, size_t ordinal, const Toolkit& toolkit)
    : Device(std::move(name), number),
      context_(int(ordinal), toolkit),
      pool_(std::make_shared<Pool>(
          Pool::Settings{.max_chunk = size_t{256} << 20,
                         .first = std::make_shared<Memory>(*this, false),
                         .fallback = std::make_shared<Memory>(*this, true)})) {}

Stream& CudaDevice::own_stream() {
  struct Loans : std::vector<CudaDevice*> {
    ~Loans() {
      for (CudaDevice* card : *this) {
        if (is_forked()) return;
        std::lock_guard lock(card->mutex_);
        card->spare_streams_.push_back(std::exchange(own_streams[card->number], nullptr));
      }
    }
  };
  refuse_if_forked();
  Stream*& own = own_streams[number];
  if (own) return *own;
  std::lock_guard lock(mutex_);
  if (spare_streams_.empty()) {
    spare_streams_.push_back(streams_.emplace_back(std::make_unique<Stream>(context_)).get());
    has_several_streams_ = streams_.size() > 1;
  }
  thread_local Loans loans;
  loans.push_back(this);
  own = spare_streams_.back();
  spare_streams_.pop_back();
  return *own;
}

CudaDevice::Turn::Turn(CudaDevice& card) : stream(card.own_stream()), card_(card) {
  follow_others();
}

CudaDevice::Turn::~Turn() {
  if (!Evaluation::is_open()) card_.flush();
}

void CudaDevice::Turn::follow_others() {
  if (!card_.has_several_streams_) return;
  std::lock_guard lock(card_.mutex_);
  for (const auto& other : card_.streams_) {
    if (other.get() != &stream) stream.follow(*other);
  }
}

std::byte* CudaDevice::Turn::scratch_bytes(size_t bytes) {
  constexpr size_t least_block = 256 << 10;
  bytes = (bytes + Pool::alignment - 1) / Pool::alignment * Pool::alignment;
  if (blocks_.empty() || bytes > blocks_.back().size() - used_) {
    blocks_.push_back(card_.pool_->allocate(std::max(bytes, least_block)));
    used_ = 0;
    // Another thread may have freed this block since the turn began, with work on it still queued.
    follow_others();
  }
  return blocks_.back().data() + std::exchange(used_, used_ + bytes);
}

void CudaDevice::publish() noexcept {
  if (Stream* stream = own_streams[number]) stream->publish();
}

void CudaDevice::flush() noexcept try {
  Stream* stream = own_streams[number];
  if (!stream || is_forked()) return;
  stream->publish();
  stream->send(!Evaluation::is_open());
} catch (const std::exception&) {
  // The stream keeps its work or its failure, so the next wait reports it.
}

void CudaDevice::wait_for_all_threads() {
  {
    std::lock_guard lock(mutex_);
    for (const auto& stream : streams_) stream->send();
  }
  check(driver().cuCtxSynchronize(), "finish its work");
}

void CudaDevice::zero(void* to, size_t bytes) { Turn(*this).stream.fill(to, nullptr, bytes); }

void CudaDevice::copy(void* to, const void* from, size_t bytes) {
  Turn(*this).stream.copy(to, from, bytes);
}

void CudaDevice::upload(void* to, const void* from_host, size_t bytes) {
  Turn(*this).stream.upload(to, from_host, bytes);
  publish();
}

const std::byte* CudaDevice::stage(const void* on_host, size_t bytes) {
  return own_stream().stage(on_host, bytes);
}

const std::byte* CudaDevice::read(const void* from, size_t bytes) {
  return Turn(*this).stream.read(from, bytes);
}

void CudaDevice::wait() { Turn(*this).stream.wait(); }

size_t gpu_count() {
  int count = 0;
  refuse_if_forked();
  check(driver().cuDeviceGetCount(&count), "count the cards");
  return size_t(count);
}

Device& open_gpu(size_t ordinal, const std::vector<std::string>& folders) {
  if (const size_t count = gpu_count(); ordinal >= count) {
    fail(Fault::state, "expected a GPU numbered below ", count, ", got cuda:", ordinal,
         "; see what nvidia-smi lists, and whether CUDA_VISIBLE_DEVICES hides it");
  }
  const std::string name = "cuda:" + std::to_string(ordinal);
  return open_device(name, [&](size_t number) {
    return std::make_unique<CudaDevice>(name, number, ordinal, load_toolkit(folders));
  });
}

}  // namespace plait::cuda
