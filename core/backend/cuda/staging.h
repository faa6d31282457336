#pragma once

#include <list>

#include "backend/cuda/context.h"

namespace plait::cuda {

// Collects the tables and small values of one stream's kernels in pinned memory, so that one copy
// takes them all to the card. Its memory lasts as long as the process.
class Staging {
 public:
  Staging(const Context& context, CUstream_st* stream) : context_(context), stream_(stream) {}

  // Gives the address that the bytes will have on the card after the next `upload`.
  const std::byte* add(const void* from, size_t bytes);

  // These two need the context to be current.
  void upload();
  // Call this after launching every kernel that reads the added bytes. Their memory is reused once
  // those kernels end.
  void retire();

 private:
  struct Page {
    std::byte *on_host, *on_card;
    size_t size;
    CUevent_st* done;
    size_t used = 0, uploaded = 0;
  };

  void open_page(size_t bytes);

  const Context& context_;
  CUstream_st* stream_;
  std::list<Page> open_, retired_;
  size_t page_size_ = 2 << 20;
};

}  // namespace plait::cuda
