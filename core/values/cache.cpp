#include "values/cache.h"

#include <bit>
#include <cstring>

#include "base/error.h"

namespace plait {

Cache::Cache(size_t layers, size_t heads, PageLayout layout)
    : layers(layers), heads(heads), layout(layout) {}

void Cache::Table::add(std::shared_ptr<Page> page) {
  addresses.push_back(page->block.data<float>());
  pages.push_back(std::move(page));
}

std::shared_ptr<Cache::Table> Cache::first_pages(size_t count) const {
  return std::make_shared<Table>(
      Table{{table_->pages.begin(), table_->pages.begin() + count},
            {table_->addresses.begin(), table_->addresses.begin() + count}});
}

Cache Cache::first(size_t length) const {
  Cache prefix = *this;
  prefix.length_ = std::min(length, length_);
  prefix.table_ = first_pages(PageLayout::pages_for(prefix.length_));
  return prefix;
}

void Cache::read(size_t layer, float* keys, float* values) const {
  const size_t per_word = layout.precision == Precision::float32 ? 1 : 2;
  const auto element = [&](const float* word, size_t number) {
    if (per_word == 1) return *word;
    uint16_t half;
    std::memcpy(&half, reinterpret_cast<const char*>(word) + number % 2 * sizeof half, sizeof half);
    return std::bit_cast<float>(uint32_t(half) << 16);
  };
  for (size_t token = 0; token < length_; ++token) {
    const size_t slot = token % PageLayout::tokens;
    for (size_t head = 0; head < heads; ++head) {
      const float* page = table_->addresses[token / PageLayout::tokens] + offset_of(layer, head);
      for (size_t at = 0; at < layout.key_width; ++at) {
        *keys++ = element(page + at / per_word * PageLayout::tokens + slot, at);
      }
      const float* row = page + layout.values_offset + slot / per_word * layout.value_stride;
      for (size_t at = 0; at < layout.value_width; ++at) *values++ = element(row + at, slot);
    }
  }
}

CacheUse::CacheUse(const Cache& earlier, size_t count, Pool& pool)
    : cache_(earlier), held_(earlier.length_) {
  constexpr size_t full = PageLayout::tokens;
  const size_t length = cache_.length_ = held_ + count;
  cache_.unwritten_ = std::make_shared<std::atomic<size_t>>(cache_.layers);
  const auto tokens_in = [&](size_t page) { return std::min(full, length - page * full); };

  size_t kept = earlier.table_->pages.size();
  if (size_t used = held_ % full) {
    // A use that only reads gets a copy too, since another thread may be filling that page.
    const std::shared_ptr<Cache::Page>& last = earlier.table_->pages.back();
    if (count == 0 || !last->claimed.compare_exchange_strong(used, tokens_in(kept - 1))) {
      inherited_ = last, --kept;
    }
  }
  if (kept == PageLayout::pages_for(length)) return;
  const std::shared_ptr<Cache::Table> table = earlier.first_pages(kept);
  for (size_t page = kept; page < PageLayout::pages_for(length); ++page) {
    table->add(std::make_shared<Cache::Page>(pool.allocate(cache_.page_bytes()), tokens_in(page)));
  }
  cache_.table_ = table;
}

void CacheUse::locate(Attention::Head& head, size_t layer, size_t index) const {
  head.layout = &cache_.layout;
  head.pages = cache_.table_->addresses.data();
  head.offset = cache_.offset_of(layer, index);
  head.inherited = inherited_ ? inherited_->block.data<float>() : nullptr;
  head.held = held_;
}

void CacheUse::finish_layer() {
  if (--*cache_.unwritten_ > 0) return;
  cache_ = Cache(0, 0, cache_.layout);
  inherited_.reset();
}

}  // namespace plait
