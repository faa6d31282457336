// The keys and values of a sequence's tokens, in pages that its continuations share.
#pragma once

#include "backend/attention.h"

namespace plait {

// A value: nothing changes the tokens that it has, though they may still be waiting to be written.
// A page holds some consecutive tokens, for all the layers and heads, in the host's memory.
class Cache {
 public:
  Cache(size_t layers, size_t heads, PageLayout layout);

  size_t length() const { return length_; }
  // Whether every layer has written its part.
  bool is_complete() const { return !unwritten_ || unwritten_->load() == 0; }
  Cache first(size_t length) const;
  // Copies one layer's keys and values out, each as (length, heads, width). It must be complete.
  void read(size_t layer, float* keys, float* values) const;

  size_t layers, heads;
  PageLayout layout;

 private:
  friend class CacheUse;

  struct Page {
    Page(Block block, size_t claimed) : block(std::move(block)), claimed(claimed) {}

    Block block;
    // The tokens that some cache has taken. The first to continue from there writes in place.
    std::atomic<size_t> claimed;
  };
  struct Table {
    void add(std::shared_ptr<Page> page);

    std::vector<std::shared_ptr<Page>> pages;
    std::vector<float*> addresses;
  };

  size_t offset_of(size_t layer, size_t head) const {
    return (layer * heads + head) * layout.words;
  }
  size_t page_bytes() const { return offset_of(layers, 0) * sizeof(float); }
  std::shared_ptr<Table> first_pages(size_t count) const;

  std::shared_ptr<const Table> table_ = std::make_shared<Table>();
  size_t length_ = 0;
  std::shared_ptr<std::atomic<size_t>> unwritten_;  // Layers.
};

// One pass of some new tokens, or of none, through all the layers of a cache. A graph holds it as
// the attachment of a constant. It lets go of the pages as soon as the last layer has run.
class CacheUse {
 public:
  // Takes the memory for `count` more tokens now, so that running out is the caller's error alone.
  CacheUse(const Cache& earlier, size_t count, Pool& pool);

  // With the new tokens. It is empty once the last layer has run.
  const Cache& cache() const { return cache_; }
  size_t held() const { return held_; }
  // Fills in where a head lies.
  void locate(Attention::Head& head, size_t layer, size_t index) const;
  void finish_layer();

 private:
  Cache cache_;
  size_t held_;
  std::shared_ptr<Cache::Page> inherited_;
};

}  // namespace plait
