#include "values/weights.h"

#include <map>
#include <numeric>

#include "base/error.h"
#include "base/process.h"

namespace plait {
namespace {

// Which snapshots are open. Its mutex is held only to swap or copy pointers.
struct Timeline {
  std::mutex mutex;
  std::list<WeightSnapshot*> open;  // Oldest first.
  uint64_t snapshots = 0;
  std::atomic<uint64_t> steps{0};
};

Timeline& timeline() { return immortal<Timeline>(); }

std::atomic<uint64_t> weights_made{0};
thread_local uint64_t own_step = 0;

}  // namespace

Weights::Weights(std::shared_ptr<Array> initial)
    : type(initial->type),
      id(++weights_made),
      device_(&initial->device),
      current_(std::move(initial)) {
  std::lock_guard lock(timeline().mutex);
  served_ = timeline().snapshots;
}

std::shared_ptr<Array> Weights::current() {
  const auto [array, scale] = stored();
  return scale == 1 ? array : array->times(scale);
}

std::pair<std::shared_ptr<Array>, double> Weights::stored() {
  std::shared_lock reading(elements_);
  std::lock_guard lock(timeline().mutex);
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
    writers.try_emplace(weights->id, weights->writer_, std::defer_lock);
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

WeightSnapshot::WeightSnapshot() {
  std::lock_guard lock(timeline().mutex);
  place_ = timeline().open.insert(timeline().open.end(), this);
  number_ = ++timeline().snapshots;
  steps_ = timeline().steps;
}

WeightSnapshot::~WeightSnapshot() {
  std::lock_guard lock(timeline().mutex);
  timeline().open.erase(place_);
  held_.clear();  // Under the lock, so that a step writes in place only after our reads end.
}

WeightSnapshot::Version* WeightSnapshot::find(const Weights& weights) {
  const uint32_t at = held_index_.find(hash_step(0, weights.id), [&](uint32_t other) {
    return held_[other].weights_id == weights.id;
  });
  return at == HashIndex::absent ? nullptr : &held_[at];
}

WeightSnapshot::Version& WeightSnapshot::add(Version version) {
  held_.push_back(std::move(version));
  held_index_.insert(hash_step(0, held_.back().weights_id), uint32_t(held_.size() - 1));
  return held_.back();
}

// Its array is always given: with old rows, it is the one that they differ from.
WeightSnapshot::Version WeightSnapshot::version_of(const Weights& weights) {
  const Version* held = find(weights);
  Version version = held ? *held : Version{weights.id, nullptr, weights.unpublished_.lock()};
  if (version.old_rows) version.array = version.old_rows->replaced_table;
  if (!version.array) version.array = weights.current_;
  return version;
}

std::shared_ptr<Array> WeightSnapshot::whole(Weights& weights) {
  std::shared_lock reading(weights.elements_);
  std::unique_lock lock(timeline().mutex);
  auto [id, array, old_rows] = version_of(weights);
  if (old_rows || array->scale != 1) {
    lock.unlock();
    array = old_rows ? old_rows->restore(*array) : array->times(array->scale);
    lock.lock();
  }
  Version* held = find(weights);
  return (held ? *held = {id, std::move(array)} : add({id, std::move(array)})).array;
}

WeightSnapshot::Rows WeightSnapshot::rows(Weights& weights, size_t width) {
  std::shared_lock reading(weights.elements_);
  std::unique_lock lock(timeline().mutex);
  auto [id, array, old_rows] = version_of(weights);
  lock.unlock();
  if (old_rows && !old_rows->has_width(width)) return {{}, old_rows->restore(*array)};
  return {std::move(reading), std::move(array), std::move(old_rows)};
}

uint64_t steps_taken() { return timeline().steps; }
uint64_t last_own_step() { return own_step; }

Step::Step(std::vector<Target> targets, bool hogwild)
    : targets_(std::move(targets)), holds_(targets_.size()) {
  if (!hogwild) lock_in_order();
  choose_places(hogwild);
  for (Hold& hold : holds_) {
    if (hold.versioned && !hold.by_rows && !in_place_) hold.elements.unlock();
  }
  for (size_t index = 0; index < targets_.size(); ++index) {
    Target& target = targets_[index];
    Hold& hold = holds_[index];
    if (target.after) continue;
    if (hold.by_rows) save_old_rows(target, hold);
    if (!hold.versioned || hold.by_rows || in_place_) {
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

// Decides which targets change by rows, and whether the others can change in place.
void Step::choose_places(bool hogwild) {
  std::lock_guard lock(timeline().mutex);
  const uint64_t newest = timeline().open.empty() ? 0 : timeline().open.back()->number_;
  for (size_t index = 0; index < targets_.size(); ++index) {
    Target& target = targets_[index];
    Hold& hold = holds_[index];
    Weights& weights = *target.weights;
    const bool is_read = weights.current_.use_count() > 1;  // As a whole, by a graph or by NumPy.
    target.before = weights.current_;
    weights.last_step_ = timeline().steps + 1;
    hold.versioned = !hogwild && !weights.current_->shared_with_forks;
    if (!hold.versioned) continue;
    hold.by_rows = target.extent == Extent::rows && !is_read;
    std::erase_if(weights.old_rows_, [](const auto& old) { return old.expired(); });
    for (const auto& each : weights.old_rows_) {
      if (auto old = each.lock()) hold.old_rows.push_back(std::move(old));
    }
    hold.by_rows &=
        target.rows.empty() || hold.old_rows.empty() || hold.old_rows[0]->has_width(target.width);
    // Another thread may start to read at any moment, and must not have to wait.
    const bool is_needed = is_read || !hold.old_rows.empty() || weights.many_threads_;
    if (newest > weights.served_ || target.after || (is_needed && !hold.by_rows)) in_place_ = false;
  }
}

void Step::save_old_rows(const Target& target, Hold& hold) const {
  std::vector<std::shared_ptr<OldRows>>& versions = hold.old_rows;
  // Only the version before it and this step refer to one that no snapshot reads.
  for (size_t at = versions.size(); at-- > 1;) {
    if (versions[at].use_count() > 2) continue;
    versions[at - 1]->absorb_next();
    versions.erase(versions.begin() + at);
  }
  if (in_place_) {
    if (!versions.empty()) versions.back()->save(*target.before, target.rows, target.width);
    return;
  }
  hold.newest = std::make_shared<OldRows>(*target.before);
  hold.newest->save(*target.before, target.rows, target.width);
  std::lock_guard lock(timeline().mutex);
  target.weights->old_rows_.push_back(hold.newest);
  if (!versions.empty()) versions.back()->next = hold.newest;
}

void Step::lock_in_order() {
  SmallVector<size_t> order(targets_.size());
  std::iota(order.begin(), order.end(), 0);
  const auto id = [&](size_t index) { return targets_[index].weights->id; };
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
  if (target.after == target.before) target.after->packed.clear();
  if (hold.newest) {
    std::lock_guard lock(timeline().mutex);
    target.weights->unpublished_ = hold.newest;
  }
  if (hold.by_rows) hold.elements.unlock();
}

void Step::publish() {
  {
    std::lock_guard lock(timeline().mutex);
    own_step = ++timeline().steps;
    for (size_t index = 0; index < targets_.size(); ++index) {
      Weights& weights = *targets_[index].weights;
      const Hold& hold = holds_[index];
      weights.last_step_ = own_step;
      if (in_place_ || !hold.versioned) continue;
      const auto& open = timeline().open;
      for (auto at = open.rbegin(); at != open.rend() && (*at)->number_ > weights.served_; ++at) {
        if ((*at)->find(weights)) continue;
        (*at)->add({weights.id, hold.by_rows ? nullptr : weights.current_, hold.newest});
      }
      weights.served_ = timeline().snapshots;
    }
    // Nothing fails from here on, so the new versions appear together.
    for (size_t index = 0; index < targets_.size() && !in_place_; ++index) {
      Weights& weights = *targets_[index].weights;
      weights.unpublished_.reset();
      if (!holds_[index].versioned || holds_[index].by_rows) continue;
      for (const auto& old : holds_[index].old_rows) old->replaced_table = weights.current_;
      weights.old_rows_.clear();
      weights.current_ = targets_[index].after;
    }
  }
  for (Target& target : targets_) ++target.weights->changes;
  targets_.clear();  // Before unlocking, or the next step would see these references and copy.
  holds_.clear();
}

}  // namespace plait
