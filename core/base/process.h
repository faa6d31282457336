#pragma once

#include <atomic>
#include <cstdint>

namespace plait {

// The process's one T. It is never destroyed, because daemon threads outlive static destructors.
template <class T>
T& immortal() {
  static union Holder {
    Holder() : value() {}
    ~Holder() {}
    T value;
  } holder;
  return holder.value;
}

inline std::atomic<uint64_t> threads_numbered{0};

// Names the calling thread. Unlike the system's ids, a number is never used again.
inline uint64_t thread_number() {
  thread_local uint64_t number = 0;
  // It is read only once, since in a shared library each use is a call.
  if (const uint64_t known = number) [[likely]]
    return known;
  return number = ++threads_numbered;
}

}  // namespace plait
