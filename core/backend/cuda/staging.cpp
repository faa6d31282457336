#include "backend/cuda/staging.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"

namespace plait::cuda {

const std::byte* Staging::add(const void* from, size_t bytes) {
  const size_t padded = (bytes + 7) / 8 * 8;
  if (open_.empty() || padded > open_.back().size - open_.back().used) open_page(padded);
  Page& page = open_.back();
  if (bytes > 0) std::memcpy(page.on_host + page.used, from, bytes);
  page.used += padded;
  return page.on_card + (page.used - padded);
}

void Staging::open_page(size_t bytes) {
  constexpr size_t largest_growth = 32 << 20;
  // Pages grow until one holds a whole evaluation.
  if (!open_.empty()) page_size_ = std::min(2 * page_size_, largest_growth);
  const size_t size = std::max(bytes, page_size_);
  const Context::Current current(context_);
  const auto idle = std::ranges::find_if(retired_, [&](const Page& page) {
    return page.size >= size && driver().cuEventQuery(page.done) != not_ready;
  });
  if (idle != retired_.end()) {
    idle->used = idle->uploaded = 0;
    return open_.splice(open_.end(), retired_, idle);
  }
  Page page{.on_host = context_.allocate_pinned(size), .size = size};
  try {
    page.on_card = context_.allocate_on_card(size);
  } catch (const Error& error) {
    if (error.fault != Fault::memory) throw;
    page.on_card = page.on_host;  // A full card reads the tables where they are.
  }
  check(driver().cuEventCreate(&page.done, event_without_timing), "make an event");
  open_.push_back(page);
}

void Staging::upload() {
  for (Page& page : open_) {
    if (page.used > page.uploaded && page.on_card != page.on_host) {
      check(driver().cuMemcpyAsync(Address(page.on_card + page.uploaded),
                                   Address(page.on_host + page.uploaded), page.used - page.uploaded,
                                   stream_),
            "copy to the card");
    }
    page.uploaded = page.used;
  }
}

// The last page stays open while it has room for another evaluation.
void Staging::retire() {
  while (open_.size() > 1 || (!open_.empty() && open_.front().used > open_.front().size / 2)) {
    check(driver().cuEventRecord(open_.front().done, stream_), "record an event");
    retired_.splice(retired_.end(), open_, open_.begin());
  }
}

}  // namespace plait::cuda
