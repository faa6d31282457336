// Replays an allocation trace on one allocator, writing to every block. allocators.py runs it.
//
//     replay pool|malloc|bump MAX_CHUNK < TRACE
//
// The trace has a line "BLOCK BYTES STEP" for each event: no bytes means a free, and step 0 is the
// untimed start. It prints the best pass's seconds, and the peak bytes that the allocator held.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iostream>
#include <string>
#include <utility>

#include "memory/pool.h"

namespace {

constexpr int passes = 3;

struct Event {
  size_t block, bytes, step;
};
using Trace = std::vector<Event>;

// Not from getrusage, whose figure starts at the parent's.
size_t peak_resident() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  status >> word;
  return std::stoul(word) << 10;
}

class Pooled {
 public:
  Pooled(const Trace& trace, size_t max_chunk)
      : pool_(std::make_shared<plait::Pool>(plait::Pool::Settings{.max_chunk = max_chunk})),
        blocks_(trace.size()) {}
  void* allocate(Event event) {
    return (blocks_[event.block] = pool_->allocate(event.bytes)).data();
  }
  void free(size_t block) { blocks_[block] = {}; }
  size_t peak() const { return pool_->stats().peak_reserved; }

 private:
  std::shared_ptr<plait::Pool> pool_;
  std::vector<plait::Block> blocks_;
};

// Whichever malloc the process has. It asks for no alignment, which only helps it.
class Malloced {
 public:
  explicit Malloced(const Trace& trace) : blocks_(trace.size()), before_(peak_resident()) {}
  void* allocate(Event event) { return (blocks_[event.block] = Owner(malloc(event.bytes))).get(); }
  void free(size_t block) { blocks_[block].reset(); }
  size_t peak() const { return peak_resident() - before_; }

 private:
  using Owner = std::unique_ptr<void, decltype([](void* block) { std::free(block); })>;
  std::vector<Owner> blocks_;
  size_t before_;
};

// Static memory with hindsight: each step bumps from the start of an arena that just fits the
// largest, and blocks that outlive their step lie apart.
class Bumped {
 public:
  explicit Bumped(const Trace& trace) : offsets_(trace.size()) {
    std::vector<size_t> freed_in(trace.size(), SIZE_MAX);
    for (const Event& event : trace) {
      if (event.bytes == 0) freed_in[event.block] = event.step;
    }
    size_t step = 0, next = 0;
    for (const Event& event : trace) {
      if (std::exchange(step, event.step) != event.step) next = 0;
      if (event.bytes == 0 || freed_in[event.block] != step) continue;
      offsets_[event.block] = std::exchange(next, next + event.bytes);
      size_ = std::max(size_, next);
    }
    for (const Event& event : trace) {
      if (event.bytes == 0 || freed_in[event.block] == event.step) continue;
      offsets_[event.block] = std::exchange(size_, size_ + event.bytes);
    }
    arena_ = plait::default_pool()->allocate(size_);
  }
  void* allocate(Event event) { return arena_.data() + offsets_[event.block]; }
  void free(size_t) {}
  size_t peak() const { return size_; }

 private:
  std::vector<size_t> offsets_;
  size_t size_ = 0;
  plait::Block arena_;
};

void replay(const Trace& trace, auto allocator) {
  using Clock = std::chrono::steady_clock;
  auto best = std::chrono::duration<double>::max();
  for (int pass = 0; pass < passes; ++pass) {
    auto start = Clock::now();
    for (const Event& event : trace) {
      if (event.bytes == 0) {
        allocator.free(event.block);
      } else {
        std::memset(allocator.allocate(event), pass + 1, event.bytes);
      }
      if (event.step == 0) start = Clock::now();
    }
    best = std::min<decltype(best)>(best, Clock::now() - start);
    for (size_t block = 0; block < trace.size(); ++block) allocator.free(block);
  }
  std::cout << best.count() << ' ' << allocator.peak() << '\n';
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  Trace trace;
  for (Event event; std::cin >> event.block >> event.bytes >> event.step;) trace.push_back(event);
  const std::string kind = arguments[1];
  if (kind == "pool") replay(trace, Pooled(trace, std::stoul(arguments[2])));
  if (kind == "malloc") replay(trace, Malloced(trace));
  if (kind == "bump") replay(trace, Bumped(trace));
}
