// The pool's tests that Python cannot do well: real parallelism, and a system that fails on cue.
#include "memory/pool.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <map>
#include <random>
#include <source_location>
#include <thread>

#include "base/error.h"
#include "memory/arena.h"

namespace plait {
namespace {

void expect(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::cerr << where.file_name() << ':' << where.line() << ": failed\n";
  std::_Exit(1);
}

// Host memory that knows what is out, and refuses the request that it is told to.
class WatchedSystem final : public SystemAllocator {
 public:
  explicit WatchedSystem(size_t refused = SIZE_MAX) : refused_(refused) {}

  std::byte* allocate(size_t bytes) override {
    if (requests++ == refused_) fail(Fault::memory, "refused on cue");
    std::byte* address = host_->allocate(bytes);
    out[address] = bytes;
    return address;
  }

  void release(std::byte* address, size_t bytes) noexcept override {
    expect(out.contains(address) && out[address] == bytes);
    out.erase(address);
    host_->release(address, bytes);
  }

  size_t bytes_out() const {
    size_t total = 0;
    for (const auto& [address, bytes] : out) total += bytes;
    return total;
  }

  size_t requests = 0;
  std::map<std::byte*, size_t> out;

 private:
  size_t refused_;
  std::shared_ptr<SystemAllocator> host_ = host_memory();
};

// A block whose every word holds one stamp.
struct Stamped {
  Stamped(Block given, uint64_t stamp) : block(std::move(given)), stamp(stamp) {
    std::fill_n(block.data<uint64_t>(), words(), stamp);
  }
  size_t words() const { return block.size() / sizeof(uint64_t); }
  bool intact() const {
    const uint64_t* first = block.data<uint64_t>();
    return size_t(std::count(first, first + words(), stamp)) == words();
  }

  Block block;
  uint64_t stamp;
};

constexpr size_t chunk = 16 << 10;

std::shared_ptr<Pool> small_pool(std::shared_ptr<SystemAllocator> first,
                                 std::shared_ptr<SystemAllocator> fallback, size_t chunks) {
  return std::make_shared<Pool>(Pool::Settings{64, chunk, chunks * chunk, true, first, fallback});
}

// Mostly small, sometimes a good part of a chunk, and now and then huge.
size_t random_size(std::mt19937_64& random) {
  const size_t kind = random() % 200;
  return random() % (kind == 0 ? 2 * chunk : kind < 10 ? chunk / 2 : 512);
}

// Allocates and frees at random. Returns how many blocks it found intact as it freed them.
size_t churn(Pool& pool, uint64_t seed, size_t operations) {
  std::mt19937_64 random(seed);
  std::vector<Stamped> live;
  size_t checked = 0;
  for (size_t done = 0; done < operations; ++done) {
    if (random() % 200 >= live.size()) {
      live.emplace_back(pool.allocate(random_size(random)), random());
    } else {
      std::swap(live[random() % live.size()], live.back());
      expect(live.back().intact());
      ++checked;
      live.pop_back();
    }
    if (done % 10'000 == 0) pool.trim();
    if (done % 1'000 == 0) {
      const Pool::Stats stats = pool.stats();
      expect(stats.used <= stats.reserved && stats.used <= stats.peak);
    }
  }
  return checked;
}

void a_million_operations_from_eight_threads_keep_every_byte() {
  const auto first = std::make_shared<WatchedSystem>(), second = std::make_shared<WatchedSystem>();
  auto pool = small_pool(first, second, 4);
  std::atomic<size_t> checked = 0;
  std::vector<std::thread> threads;
  for (uint64_t seed = 0; seed < 8; ++seed) {
    threads.emplace_back([&, seed] { checked += churn(*pool, seed, 125'000); });
  }
  for (std::thread& thread : threads) thread.join();
  expect(checked > 499'000 && pool->stats().used == 0 && second->requests > 0);
  pool.reset();
  expect(first->out.empty() && second->out.empty());
}

// Returns whether the refused request was ever made.
bool survives_refusal(size_t refused, size_t tier, bool with_fallback) {
  const auto failing = std::make_shared<WatchedSystem>(refused);
  const auto sound = std::make_shared<WatchedSystem>();
  auto pool = tier == 1 ? small_pool(sound, failing, 2)
                        : small_pool(failing, with_fallback ? sound : nullptr, 1000);
  std::mt19937_64 random(1);
  std::vector<Stamped> live;
  size_t errors = 0;
  for (size_t round = 0; round < 150; ++round) {
    if (round % 3 == 2) live.erase(live.begin() + random() % live.size());
    const size_t size = random() % (chunk + chunk / 4), used = pool->stats().used;
    try {
      live.emplace_back(pool->allocate(size), round);
    } catch (const Error& error) {
      ++errors;
      expect(error.fault == Fault::memory && pool->stats().used == used);
      expect(std::string(error.what()).find("refused on cue") != std::string::npos);
      live.emplace_back(pool->allocate(size), round);
    }
    expect(pool->stats().reserved == failing->bytes_out() + sound->bytes_out());
  }
  const bool reached = failing->requests > refused, rescued = tier == 0 && with_fallback;
  expect(errors == (reached && !rescued ? 1 : 0));
  pool.reset();  // The blocks keep it alive.
  expect(std::ranges::all_of(live, &Stamped::intact));
  live.clear();
  expect(failing->out.empty() && sound->out.empty());
  return reached;
}

void failing_each_system_allocation_in_turn_leaks_nothing() {
  for (const auto& [tier, with_fallback] : {std::pair{0, false}, {0, true}, {1, true}}) {
    size_t refused = 0;
    while (survives_refusal(refused, tier, with_fallback)) ++refused;
    expect(refused > 50);
  }
}

void an_arena_that_is_refused_gives_everything_back() {
  for (size_t refused = 0; refused < 20; ++refused) {
    const auto system = std::make_shared<WatchedSystem>(refused);
    try {
      Arena arena(small_pool(system, nullptr, 1000));
      std::mt19937_64 random(2);
      while (true) arena.allocate(random() % 2 ? 64 : random_size(random));
    } catch (const Error&) {
      expect(system->requests == refused + 1 && system->out.empty());
    }
  }
}

}  // namespace
}  // namespace plait

int main() {
  plait::a_million_operations_from_eight_threads_keep_every_byte();
  plait::failing_each_system_allocation_in_turn_leaks_nothing();
  plait::an_arena_that_is_refused_gives_everything_back();
}
