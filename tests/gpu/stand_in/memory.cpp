// The cards' memory, and the checks on each access that a kernel makes.
#include <sys/mman.h>
#include <xmmintrin.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <numeric>
#include <random>

#include "stand_in.h"

namespace stand_in {
namespace {

constexpr size_t page = 4096, space = size_t{256} << 30;
// New memory reads as NaN, up to this much of it.
constexpr size_t most_poisoned = 8 << 20;

char* reserve(size_t bytes, int protection) {
  void* address =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) die("cannot reserve address space");
  return static_cast<char*>(address);
}

struct Allocation {
  int card;
  size_t bytes;
};

// Addresses are never used again, so freed memory stays out of reach.
char* const base = reserve(space, PROT_NONE);
char* next_address = base;
std::map<char*, Allocation> allocations;
std::map<int, size_t> used;
int open_card = pinned;

// Each word remembers the turns that last wrote it and read it.
struct Uses {
  uint64_t writer, reader;
};
Uses* const last_uses =
    reinterpret_cast<Uses*>(reserve(space / 4 * sizeof(Uses), PROT_READ | PROT_WRITE));
uint64_t turn = 1, launch_start, block_start, phase_start;
// What other streams have run, and a card could have run beside the current work. Earliest first.
std::vector<Turns> unordered;
unsigned current_block;
std::string kernel_name;
const char* stack_top;
std::minstd_rand generator;

void expect_ordered(uint64_t other) {
  const auto after = std::ranges::upper_bound(unordered, other, {}, &Turns::first);
  if (after != unordered.begin() && other < std::prev(after)->end) {
    die("a race in " + kernel_name + ": two streams used one address, with no wait between");
  }
}

[[gnu::always_inline]] inline void access(const void* pointer, size_t bytes, size_t alignment,
                                          bool writes) {
  const size_t offset = uintptr_t(pointer) - uintptr_t(base);
  if (offset >= space) {
    if (pointer > __builtin_frame_address(0) && pointer < stack_top) return;
    die(kernel_name + " used an address in the host's ordinary memory");
  }
  if (offset % alignment != 0) die(kernel_name + " used a misaligned address");
  if (bytes < 4) return;  // Neighbouring bytes may belong to different threads.
  for (size_t word = offset / 4; word < (offset + bytes) / 4; ++word) {
    auto& [writer, reader] = last_uses[word];
    if (writer >= launch_start && writer != turn &&
        (writer < block_start || writer >= phase_start)) {
      die("a race in " + kernel_name + ": two threads used one address, with no barrier between");
    }
    if (!unordered.empty()) {
      expect_ordered(writer);
      if (writes) expect_ordered(reader);
    }
    (writes ? writer : reader) = turn;
  }
}

}  // namespace

void die(const std::string& why) {
  std::fprintf(stderr, "stand-in: %s\n", why.c_str());
  std::abort();
}

long setting(const char* name, long otherwise) {
  const char* value = std::getenv((std::string("STAND_IN_") + name).c_str());
  return value ? std::atol(value) : otherwise;
}

void* allocate(int card, size_t bytes) {
  const size_t room = setting(card == pinned ? "PINNED_BYTES" : "CARD_BYTES", long{8} << 30);
  if (used[card] + bytes > room) return nullptr;
  char* address = next_address;
  next_address += (bytes + page - 1) / page * page + page;
  if (next_address > base + space) die("out of address space");
  mprotect(address, bytes, PROT_READ | PROT_WRITE);
  madvise(address, bytes, MADV_HUGEPAGE);  // Each wait changes the protection of every page.
  if (!free_kernels) std::memset(address, 0xff, std::min(bytes, most_poisoned));
  if (card != pinned) mprotect(address, bytes, PROT_NONE);
  used[card] += bytes;
  allocations[address] = {card, bytes};
  return address;
}

void release(void* address) {
  const auto found = allocations.extract(static_cast<char*>(address));
  if (!found) die("freed what was not allocated");
  used[found.mapped().card] -= found.mapped().bytes;
  madvise(address, found.mapped().bytes, MADV_DONTNEED);
  mprotect(address, found.mapped().bytes, PROT_NONE);
}

bool is_known(const void* address, size_t bytes) {
  char* start = static_cast<char*>(const_cast<void*>(address));
  if (start < base || start >= base + space) return false;
  const auto after = allocations.upper_bound(start);
  if (after == allocations.begin() ||
      start + bytes > std::prev(after)->first + std::prev(after)->second.bytes) {
    die("a copy or a product reaches outside its allocation");
  }
  return true;
}

void open_memory_of(int card) {
  if (card == open_card) return;
  for (const auto& [address, allocation] : allocations) {
    if (allocation.card == pinned || (allocation.card != card && allocation.card != open_card))
      continue;
    mprotect(address, allocation.bytes,
             allocation.card == card ? PROT_READ | PROT_WRITE : PROT_NONE);
  }
  open_card = card;
}

Turns run_work(std::vector<Turns> others, const std::function<void()>& work) {
  unordered = std::move(others);
  std::ranges::sort(unordered, {}, &Turns::first);
  const uint64_t first = ++turn;
  work();
  return {first, ++turn};
}

void run_blocks(const std::string& name, unsigned count, const std::function<void()>& block) {
  constexpr unsigned flush_denormals = 0x8040;
  std::vector<unsigned> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), generator);
  kernel_name = name;
  stack_top = static_cast<char*>(__builtin_frame_address(0));
  launch_start = ++turn;
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | flush_denormals);
  for (unsigned number : order) {
    current_block = number;
    block_start = phase_start = ++turn;
    block();
  }
  _mm_setcsr(mode);
}

}  // namespace stand_in

// What kernel_prelude.h declares, and the calls that -fsanitize=thread puts before each access.
extern "C" {
using namespace stand_in;

unsigned stand_in_block() { return current_block; }
unsigned stand_in_barrier() { return phase_start = ++turn, unsigned(generator() >> 8); }
void stand_in_next_thread() { ++turn; }
unsigned atomicCAS(unsigned* at, unsigned expected, unsigned value) {
  return __sync_val_compare_and_swap(at, expected, value);
}

void __tsan_init() {}
#define HOOKS(bytes)                                                                  \
  void __tsan_read##bytes(void* at) { access(at, bytes, std::min(bytes, 8), false); } \
  void __tsan_write##bytes(void* at) { access(at, bytes, std::min(bytes, 8), true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16) void __tsan_read_range(void* at, size_t bytes) {
  access(at, bytes, 1, false);
}
void __tsan_write_range(void* at, size_t bytes) { access(at, bytes, 1, true); }
}
