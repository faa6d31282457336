// A stand-in for NVIDIA's driver, NVRTC and cuBLAS, under which the real back end runs with no GPU.
//
// It is as unhelpful as a card is allowed to be. Work runs only when something waits for it, blocks
// and threads run in a shuffled order, and the host cannot touch the card's memory. It aborts on a
// kernel's race or stray address. Environment variables that start with STAND_IN_ steer it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

namespace stand_in {

constexpr int card_count = 2;
constexpr int pinned = -1;  // In place of a card's number.

inline std::recursive_mutex mutex;

[[noreturn]] void die(const std::string& why);
long setting(const char* name, long otherwise);

// Gives null if the card, or pinned memory, is full.
void* allocate(int card, size_t bytes);
void release(void* address);
bool is_known(const void* address, size_t bytes);
// Makes one card's memory reachable, and no other's. `pinned` closes them all.
void open_memory_of(int card);

// Runs the blocks of one launch, and watches their reads and writes.
void run_blocks(const std::string& name, unsigned count, const std::function<void()>& block);

// Queues work as a launch does.
void launch(CUstream stream, std::function<void()> work);

}  // namespace stand_in
