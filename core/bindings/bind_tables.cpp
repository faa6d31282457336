// What the parameter server does per element and per row, on NumPy's arrays where they lie.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <mutex>

#include "base/error.h"
#include "base/float_mode.h"
#include "base/hash_index.h"
#include "bindings/bind.h"
#include "kernels/kernels.h"
#include "memory/pool.h"

namespace plait {
namespace {
namespace tables {

template <class T>
using Numpy = nb::ndarray<T, nb::c_contig, nb::device::cpu>;

constexpr size_t elements_worth_leaving = 1 << 14;
// Rows lie at random, so each loop asks for the memory that it will need this many turns later.
constexpr size_t lookahead = 12;

void fetch_ahead(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Or GCC finds that the caller does nothing, and drops the call.
}

const UpdateKernel& rule_named(const std::string& name) {
  const UpdateKernel* rule = kernels().updates;
  while (rule->name && name != rule->name) ++rule;
  if (!rule->name) fail(Fault::value, "expected an update rule, got '", name, "'");
  return *rule;
}

void expect_size(size_t expected, size_t got) {
  if (got != expected) fail(Fault::value, "expected ", expected, " elements, got ", got);
}

bool all_finite(Numpy<const float> values) {
  WithoutPython outside(values.size() >= elements_worth_leaving);
  FlushDenormals flush;
  return std::isfinite(kernels().sum_squares(values.data(), values.size()));
}

// `updated` may be `weights`.
void apply_rule(const std::string& name, const Coefficients& coefficients,
                Numpy<const float> weights, Numpy<float> updated, Numpy<const float> gradient,
                const std::vector<Numpy<float>>& state) {
  const UpdateKernel& rule = rule_named(name);
  UpdateRun run{weights.data(), updated.data(), gradient.data(), {}, weights.size()};
  expect_size(run.count, updated.size());
  expect_size(run.count, gradient.size());
  expect_size(rule.states, state.size());
  for (size_t i = 0; i < rule.states; ++i) {
    expect_size(run.count, state[i].size());
    run.state[i] = state[i].data();
  }
  WithoutPython outside(run.count >= elements_worth_leaving);
  FlushDenormals flush;
  rule.apply(coefficients, run);
}

// From any int64 to a number, by linear probing, in 16 to 32 bytes an entry.
class IdIndex {
 public:
  static constexpr uint32_t absent = UINT32_MAX;

  // Makes room for `count` entries in all.
  void reserve(size_t count) {
    if (4 * count < 3 * slots_.size()) return;
    std::vector<Slot> others(std::bit_ceil(count + count / 3 + 2));
    others.swap(slots_);
    for (const Slot& slot : others) {
      if (slot.number != absent) (*this)[slot.id] = slot.number;
    }
  }

  // `absent` for a new id, whose number the caller then sets.
  uint32_t& operator[](int64_t id) {
    size_t at = home(id);
    while (slots_[at].number != absent && slots_[at].id != id) at = (at + 1) & (slots_.size() - 1);
    slots_[at].id = id;
    return slots_[at].number;
  }

  void prefetch(int64_t id) const { fetch_ahead(&slots_[home(id)]); }
  size_t bytes() const { return slots_.size() * sizeof(Slot); }

 private:
  struct Slot {
    [[gnu::packed]] int64_t id = 0;
    uint32_t number = absent;
  };

  size_t home(int64_t id) const { return hash_step(hash_step(0, id), 0) & (slots_.size() - 1); }

  std::vector<Slot> slots_;
};

// Rows by id, made on first use. A record is a row's weights and then its rule's state. Records
// are numbered as they are made and lie in chunks, so that growing never copies them.
class RowStore {
 public:
  RowStore(const std::string& rule, uint32_t width, uint64_t key, float scale)
      : rule_(rule_named(rule)),
        width_(width),
        record_size_(width_ * (1 + rule_.states)),
        chunk_shift_(std::bit_width(chunk_floats / (record_size_ + 1))),
        key_(key),
        scale_(scale) {
    if (width == 0) fail(Fault::value, "expected a width of at least 1");
  }

  size_t size() const {
    std::lock_guard lock(mutex_);
    return count_;
  }

  size_t bytes() const {
    std::lock_guard lock(mutex_);
    return count_ * (record_size_ * sizeof(float) + sizeof(int64_t)) + index_.bytes();
  }

  // Writes the number of each id's record.
  void locate(Numpy<const int64_t> ids, Numpy<uint32_t> numbers) {
    expect_size(ids.size(), numbers.size());
    const Access access(*this, ids.size());
    locate_all({ids.data(), ids.size()}, numbers.data());
  }

  void read(Numpy<const int64_t> ids, Numpy<float> rows) {
    expect_size(ids.size() * width_, rows.size());
    const Access access(*this, ids.size());
    std::vector<uint32_t> numbers(ids.size());
    locate_all({ids.data(), ids.size()}, numbers.data());
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (i + lookahead < numbers.size()) prefetch(numbers[i + lookahead], width_);
      std::copy_n(record(numbers[i]), width_, rows.data() + i * width_);
    }
  }

  // Applies the rule once to each record named, with the sum of its gradients in their order.
  void update(const Coefficients& coefficients, Numpy<const uint32_t> given,
              Numpy<const float> gradients) {
    expect_size(given.size() * width_, gradients.size());
    const Access access(*this, given.size());
    std::vector<uint32_t> numbers(given.data(), given.data() + given.size());
    const std::vector<uint32_t> next = link_repeats(numbers);
    std::vector<float> sum(width_);
    FlushDenormals flush;
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (i + lookahead < numbers.size()) prefetch(numbers[i + lookahead], record_size_);
      if (numbers[i] == IdIndex::absent) continue;
      float* weights = record(numbers[i]);
      UpdateRun run{weights, weights, gradients.data() + i * width_, {}, width_};
      for (size_t s = 0; s < rule_.states; ++s) run.state[s] = weights + (s + 1) * width_;
      for (size_t j = next[i]; j != IdIndex::absent; j = next[j]) {
        const float* term = gradients.data() + j * width_;
        for (size_t k = 0; k < width_; ++k) sum[k] = run.gradient[k] + term[k];
        run.gradient = sum.data();
      }
      rule_.apply(coefficients, run);
    }
  }

  // Copies out whole records, from number `first` on.
  void dump(size_t first, Numpy<int64_t> ids, Numpy<float> records) {
    expect_size(ids.size() * record_size_, records.size());
    const Access access(*this, ids.size());
    if (first > count_ || ids.size() > count_ - first) fail(Fault::index, "expected fewer rows");
    for (size_t i = 0; i < ids.size(); ++i) {
      ids.data()[i] = id_of(first + i);
      std::copy_n(record(first + i), record_size_, records.data() + i * record_size_);
    }
  }

  void load(Numpy<const int64_t> ids, Numpy<const float> records) {
    expect_size(ids.size() * record_size_, records.size());
    const Access access(*this, ids.size());
    std::vector<uint32_t> numbers(ids.size());
    locate_all({ids.data(), ids.size()}, numbers.data());
    for (size_t i = 0; i < numbers.size(); ++i) {
      std::copy_n(records.data() + i * record_size_, record_size_, record(numbers[i]));
    }
  }

 private:
  static constexpr size_t chunk_floats = 1 << 17;

  struct Access {
    Access(const RowStore& store, size_t rows)
        : outside(rows * store.width_ >= elements_worth_leaving), lock(store.mutex_) {}
    WithoutPython outside;
    std::lock_guard<std::mutex> lock;
  };

  size_t chunk_rows() const { return size_t{1} << chunk_shift_; }
  float* record(size_t number) const {
    return chunks_[number >> chunk_shift_].data<float>() + number % chunk_rows() * record_size_;
  }
  int64_t& id_of(size_t number) { return ids_[number >> chunk_shift_][number % chunk_rows()]; }

  void prefetch(uint32_t number, size_t floats) const {
    if (number == IdIndex::absent) return;
    const float* start = record(number);
    for (size_t at = 0; at < std::min<size_t>(floats, 256); at += 16) fetch_ahead(start + at);
  }

  void locate_all(std::span<const int64_t> ids, uint32_t* numbers) {
    for (size_t i = 0; i < ids.size(); ++i) {
      index_.reserve(count_ + 1);
      if (i + 2 * lookahead < ids.size()) index_.prefetch(ids[i + 2 * lookahead]);
      uint32_t& number = index_[ids[i]];
      if (number == IdIndex::absent) number = make_record(ids[i]);
      numbers[i] = number;
    }
  }

  // A new row depends on its id and the key alone, whichever shard makes it and whenever.
  uint32_t make_record(int64_t id) {
    if (count_ == IdIndex::absent) fail(Fault::memory, "expected at most ", count_, " rows");
    if (count_ >> chunk_shift_ == chunks_.size()) {
      ids_.resize(chunks_.size() + 1, std::vector<int64_t>(chunk_rows()));
      chunks_.push_back(default_pool()->allocate(chunk_rows() * record_size_ * sizeof(float)));
    }
    float* weights = record(count_);
    kernels().uniform(hash_step(hash_step(key_, id), 0), weights, width_);
    for (float& weight : std::span(weights, width_)) weight = 2 * scale_ * weight - scale_;
    std::fill(weights + width_, weights + record_size_, 0.0f);
    id_of(count_) = id;
    return uint32_t(count_++);
  }

  // For each place, the next one with the same number. Every repeat is then marked absent.
  std::vector<uint32_t> link_repeats(std::vector<uint32_t>& numbers) const {
    std::vector<uint32_t> next(numbers.size(), IdIndex::absent);
    IdIndex last_places;
    last_places.reserve(2 * numbers.size());
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (numbers[i] >= count_) fail(Fault::index, "expected a record below ", count_);
      uint32_t& last = last_places[numbers[i]];
      if (last != IdIndex::absent) next[last] = uint32_t(i), numbers[i] = IdIndex::absent;
      last = uint32_t(i);
    }
    return next;
  }

  const UpdateKernel& rule_;
  const size_t width_, record_size_, chunk_shift_;
  const uint64_t key_;
  const float scale_;
  mutable std::mutex mutex_;
  IdIndex index_;
  std::vector<Block> chunks_;
  std::vector<std::vector<int64_t>> ids_;  // By chunk.
  size_t count_ = 0;
};

}  // namespace tables
}  // namespace

void bind_tables(nb::module_& module) {
  using tables::RowStore;
  // A converted copy would take the writes that were meant for the array.
  const auto exact = nb::arg().noconvert();
  module.def("all_finite", tables::all_finite);
  module.def("apply_rule", tables::apply_rule, nb::arg(), nb::arg(), exact, exact, exact, exact);
  nb::class_<RowStore>(module, "RowStore")
      .def(nb::init<const std::string&, uint32_t, uint64_t, float>())
      .def("__len__", &RowStore::size)
      .def_prop_ro("bytes", &RowStore::bytes)
      .def("locate", &RowStore::locate, exact, exact)
      .def("read", &RowStore::read, exact, exact)
      .def("update", &RowStore::update, nb::arg(), exact, exact)
      .def("dump", &RowStore::dump, nb::arg(), exact, exact)
      .def("load", &RowStore::load, exact, exact);
}

}  // namespace plait
