// A stand-in for NVIDIA's driver, NVRTC and cuBLAS, under which the real back end runs with no GPU.
//
// It is as unhelpful as a card is allowed to be. Work runs only when something waits for it, blocks
// and threads run in a shuffled order, and the host cannot touch the card's memory. It aborts on a
// stray address, and on a race within a kernel or between two streams. Environment variables that
// start with STAND_IN_ steer it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>
#include <vector>

namespace stand_in {

constexpr int card_count = 2;
constexpr int pinned = -1;  // In place of a card's number.

inline std::recursive_mutex mutex;

[[noreturn]] void die(const std::string& why);
long setting(const char* name, long otherwise);
// With free kernels nothing runs and all results are zero, which leaves only the host's own time.
inline const bool free_kernels = setting("FREE_KERNELS", 0);
// A program may fill the cards at any time. Then nothing more fits, whatever asks for the memory.
inline bool is_full() { return setting("FULL", 0); }

// Gives null if the card, or pinned memory, is full.
void* allocate(int card, size_t bytes);
void release(void* address);
bool is_known(const void* address, size_t bytes);
// Makes one card's memory reachable, and no other's. `pinned` closes them all.
void open_memory_of(int card);

// A turn is one thread's part of one phase of a kernel. Turns are numbered as they run.
struct Turns {
  uint64_t first, end;
};
// Runs one piece of a stream's work, which must share no written word with the `unordered` turns.
Turns run_work(std::vector<Turns> unordered, const std::function<void()>& work);

// Runs the blocks of one launch, and watches their reads and writes.
void run_blocks(const std::string& name, unsigned count, const std::function<void()>& block);

// Queues work as a launch does.
void launch(CUstream stream, std::function<void()> work);

}  // namespace stand_in
