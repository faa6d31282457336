#include "values/weights.h"

#include <map>
#include <numeric>

#include "base/error.h"
#include "base/process.h"

namespace plait {
namespace {

// Which snapshots are open. Its mutex is held only to swap or copy pointers.
struct History {
  std::mutex mutex;
  std::list<Snapshot*> open;  // Oldest first.
  uint64_t snapshots = 0;
  std::atomic<uint64_t> steps{0};
  std::atomic<uint64_t> table_versions{0};  // How many TableVersions exist.
};

History& history() { return immortal<History>(); }

std::atomic<uint64_t> weights_made{0};

}  // namespace

Weights::Weights(std::shared_ptr<Array> initial)
    : type(initial->type),
      id_(++weights_made),
      device_(&initial->device),
      current_(std::move(initial)) {
  std::lock_guard lock(history().mutex);
  served_ = history().snapshots;
}

std::shared_ptr<Array> Weights::current() {
  const auto [array, scale] = stored();
  return scale == 1 ? array : array->times(scale);
}

std::pair<std::shared_ptr<Array>, double> Weights::stored() {
  std::shared_lock reading(elements_);
  std::lock_guard lock(history().mutex);
  return {current_, current_->scale};
}

// A small scale would make the elements large, and a fork would not see the scale change.
bool Weights::can_scale_lazily(double factor) {
  constexpr double smallest = 0.01;
  if (used_whole_) return false;
  const auto [array, scale] = stored();
  return factor <= 1 && scale * factor >= smallest && !array->shared_with_forks;
}

std::vector<std::shared_ptr<Array>> Weights::together(
    const std::vector<std::shared_ptr<Weights>>& all) {
  std::map<uint64_t, std::unique_lock<std::mutex>> writers;  // In the order that steps lock them.
  for (const auto& weights : all) {
    writers.try_emplace(weights->id_, weights->writer_, std::defer_lock);
  }
  for (auto& [id, writer] : writers) writer.lock();
  std::vector<std::shared_ptr<Array>> arrays;
  for (const auto& weights : all) arrays.push_back(weights->current());
  return arrays;
}

void Weights::note_use(bool whole) {
  if (whole && !used_whole_) used_whole_ = true;
  uint64_t first = first_thread_;
  if (first == 0 && first_thread_.compare_exchange_strong(first, thread_number())) return;
  if (first != thread_number() && !many_threads_) many_threads_ = true;
}

Snapshot::Snapshot() {
  std::lock_guard lock(history().mutex);
  place_ = history().open.insert(history().open.end(), this);
  number_ = ++history().snapshots;
}

Snapshot::~Snapshot() {
  std::lock_guard lock(history().mutex);
  history().open.erase(place_);
  held_.clear();  // Under the lock, so that a step writes in place only after our reads end.
}

std::shared_ptr<Array>* Snapshot::find(const Weights& weights) {
  const uint32_t at = held_index_.find(
      hash_step(0, weights.id_), [&](uint32_t other) { return held_[other].first == weights.id_; });
  return at == HashIndex::absent ? nullptr : &held_[at].second;
}

// Gives the version that it holds already, or else takes the newest.
std::shared_ptr<Array>& Snapshot::hold(const Weights& weights) {
  if (std::shared_ptr<Array>* held = find(weights)) return *held;
  held_.emplace_back(weights.id_, weights.current_);
  held_index_.insert(hash_step(0, weights.id_), uint32_t(held_.size() - 1));
  return held_.back().second;
}

std::shared_ptr<Array> Snapshot::whole(Weights& weights) {
  std::shared_lock reading(weights.elements_);
  std::unique_lock lock(history().mutex);
  std::shared_ptr<Array> held = hold(weights);
  if (held->scale == 1) return held;
  lock.unlock();
  std::shared_ptr<Array> scaled = held->times(held->scale);
  lock.lock();
  return hold(weights) = std::move(scaled);
}

Snapshot::Rows Snapshot::rows(Weights& weights) {
  std::shared_lock reading(weights.elements_);
  std::lock_guard lock(history().mutex);
  const std::shared_ptr<Array>* held = find(weights);
  return {std::move(reading), held ? *held : weights.current_};
}

uint64_t steps_taken() { return history().steps; }

TableVersions::TableVersions() { ++history().table_versions; }
TableVersions::~TableVersions() { --history().table_versions; }

Step::Step(std::vector<Target> targets, bool hogwild)
    : targets_(std::move(targets)), holds_(targets_.size()) {
  if (!hogwild) lock_in_order();
  {
    std::lock_guard lock(history().mutex);
    const uint64_t newest = history().open.empty() ? 0 : history().open.back()->number_;
    for (size_t index = 0; index < targets_.size(); ++index) {
      Target& target = targets_[index];
      const Weights& weights = *target.weights;
      const bool isolated = !hogwild && !weights.current_->shared_with_forks;
      holds_[index].is_read = isolated && weights.current_.use_count() > 1;
      target.before = weights.current_;
      holds_[index].versioned = isolated && (target.extent != Extent::rows || weights.used_whole_ ||
                                             history().table_versions > 0);
      // Another thread may start to read at any moment, and must not have to wait.
      const bool watched =
          holds_[index].is_read || newest > weights.served_ || weights.many_threads_;
      if (holds_[index].versioned && (watched || target.after)) in_place_ = false;
    }
  }
  for (Hold& hold : holds_) {
    if (hold.versioned && !in_place_) hold.elements.unlock();
  }
  for (size_t index = 0; index < targets_.size(); ++index) {
    Target& target = targets_[index];
    if (target.after) continue;
    if (holds_[index].versioned ? in_place_ : !holds_[index].is_read) {
      target.after = target.before;
    } else if (target.extent == Extent::rows) {
      target.after = target.before->copy();
    } else if (target.spare && &target.spare->device == &target.before->device) {
      target.after = std::move(target.spare);
    } else {
      target.after = std::make_shared<Array>(target.before->type, target.before->device);
    }
  }
}

void Step::lock_in_order() {
  SmallVector<size_t> order(targets_.size());
  std::iota(order.begin(), order.end(), 0);
  const auto id = [&](size_t index) { return targets_[index].weights->id_; };
  std::ranges::sort(order, {}, id);
  if (std::ranges::adjacent_find(order, {}, id) != order.end()) {
    fail(Fault::value, "expected each parameter once, got one twice");
  }
  for (size_t index : order) {
    Weights& weights = *targets_[index].weights;
    if (targets_[index].extent != Extent::replaced) weights.note_use(false);
    holds_[index].writer = std::unique_lock(weights.writer_);
  }
  for (size_t index : order) {
    holds_[index].elements = std::unique_lock(targets_[index].weights->elements_);
  }
}

void Step::finish(size_t index) {
  Target& target = targets_[index];
  Hold& hold = holds_[index];
  if (target.before->shared_with_forks && target.after != target.before) {
    const Array& values = *target.after;
    const size_t bytes = values.type.bytes();
    std::copy_n(values.device.read(values.data(), bytes), bytes, target.before->data<std::byte>());
    target.after = target.before;
  }
  if (target.extent == Extent::replaced) target.weights->device_ = &target.after->device;
  if (target.after == target.before) {
    target.after->packed.clear();
  } else if (!hold.versioned) {
    std::lock_guard lock(history().mutex);
    target.weights->current_ = target.after;
  }
  if (!hold.versioned && hold.elements) hold.elements.unlock();
}

void Step::publish() {
  if (!in_place_) {
    std::lock_guard lock(history().mutex);
    for (size_t index = 0; index < targets_.size(); ++index) {
      if (!holds_[index].versioned) continue;
      Weights& weights = *targets_[index].weights;
      const auto& open = history().open;
      for (auto at = open.rbegin(); at != open.rend() && (*at)->number_ > weights.served_; ++at) {
        (*at)->hold(weights);
      }
      weights.served_ = history().snapshots;
    }
    for (size_t index = 0; index < targets_.size(); ++index) {
      if (holds_[index].versioned) targets_[index].weights->current_ = targets_[index].after;
    }
  }
  for (Target& target : targets_) ++target.weights->changes;
  ++history().steps;
  targets_.clear();  // Before unlocking, or the next step would see these references and copy.
  holds_.clear();
}

}  // namespace plait
