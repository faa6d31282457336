// Parameters under snapshot isolation: a graph reads through a WeightSnapshot, an optimizer writes
// through a Step, and no reader sees a part of a step.
#pragma once

#include <any>
#include <atomic>
#include <list>
#include <shared_mutex>
#include <vector>

#include "base/hash_index.h"
#include "base/small_vector.h"
#include "values/old_rows.h"

namespace plait {

// The storage of one parameter.
class Weights {
 public:
  explicit Weights(std::shared_ptr<Array> initial);

  // The newest version. While it is held, steps write elsewhere.
  std::shared_ptr<Array> current();
  // The same as it is stored, and its scale. This never copies.
  std::pair<std::shared_ptr<Array>, double> stored();
  // Whether it is worth changing the scale in place of the elements.
  bool can_scale_lazily(double factor);
  // Tells later steps how the calling thread reads these weights: whole, or only by rows.
  void note_use(bool whole);

  // The newest versions of all of them, tables too, from between the same two steps.
  static std::vector<std::shared_ptr<Array>> together(
      const std::vector<std::shared_ptr<Weights>>& all);

  // Where the newest version is.
  Device& device() const { return *device_; }
  // Whether they may have changed since `steps_taken` gave this number.
  bool changed_after(uint64_t steps) const { return last_step_ > steps; }

  const Type type;
  const uint64_t id;  // Counts the weights that have been made.
  // False while the parameter is frozen. A graph reads this each time that it records a use.
  std::atomic<bool> requires_grad{true};
  std::any notes;  // Whatever a frontend keeps with a parameter, under a lock of its own.
  // For a job, which resets them: the steps that have changed it, and whether a graph has used it.
  std::atomic<uint64_t> changes{0};
  std::atomic<bool> used{false};

 private:
  friend class WeightSnapshot;
  friend class Step;

  std::atomic<Device*> device_;
  std::mutex writer_;
  std::shared_mutex elements_;  // Exclusive while they change in place.
  std::atomic<bool> used_whole_{false};
  std::atomic<uint64_t> first_thread_{0};
  std::atomic<bool> many_threads_{false};
  std::atomic<uint64_t> last_step_{0};
  // The rest is guarded by the timeline's mutex.
  std::shared_ptr<Array> current_;
  uint64_t served_;  // Snapshots up to this number already hold the version that they read.
  std::vector<std::weak_ptr<OldRows>> old_rows_;  // The differences from `current_`, oldest first.
  std::weak_ptr<OldRows> unpublished_;  // What a step has overwritten, until that step ends.
};

// All parameters as they were at its construction. It copies nothing. A step that would overwrite
// what an open snapshot might read leaves the old version here: the old buffer of weights that it
// changes whole, and the old rows of a table.
class WeightSnapshot {
 public:
  WeightSnapshot();
  ~WeightSnapshot();
  WeightSnapshot(const WeightSnapshot&) = delete;

  std::shared_ptr<Array> whole(Weights& weights);

  // A table, for as long as it takes to copy some of its rows. Steps wait meanwhile.
  struct Rows {
    std::shared_lock<std::shared_mutex> lock;
    std::shared_ptr<const Array> array;
    std::shared_ptr<const OldRows> old;  // If there are any, they stand in for the array's.

    // The reader applies this.
    double scale() const { return old ? old->scale : array->scale; }
  };
  Rows rows(Weights& weights, size_t width);

  // What `steps_taken` gave when it opened.
  uint64_t steps() const { return steps_; }

 private:
  friend class Step;

  // One version of some weights: an array, or else the differences from one.
  struct Version {
    uint64_t weights_id;
    std::shared_ptr<Array> array;
    std::shared_ptr<OldRows> old_rows;
  };

  // These need the timeline's mutex.
  Version* find(const Weights& weights);
  Version& add(Version version);
  Version version_of(const Weights& weights);

  uint64_t number_, steps_;
  std::list<WeightSnapshot*>::iterator place_;
  SmallVector<Version> held_;
  HashIndex held_index_;
};

// How many steps have been taken on any weights. It rises before a step returns.
uint64_t steps_taken();
// What that gave just after the calling thread's latest step.
uint64_t last_own_step();

// Changes several parameters at once. Construction takes the locks and all the memory needed.
class Step {
 public:
  enum class Extent { rows, whole, replaced };

  struct Target {
    Weights* weights;
    Extent extent;
    std::shared_ptr<Array> after;  // Given if replaced. The same as `before` if in place.
    // If given, and the step cannot be in place, the new weights go here and not to fresh memory.
    std::shared_ptr<Array> spare = nullptr;
    // For the extent `rows`: the distinct numbers of those that change, and their size.
    std::span<const int64_t> rows = {};
    size_t width = 0;
    std::shared_ptr<Array> before = nullptr;
  };

  // A hogwild step is always in place, and takes none of the parameters' locks.
  explicit Step(std::vector<Target> targets, bool hogwild = false);

  // Where a target's weights will be after the step.
  Device& device(size_t index) const { return targets_[index].after->device; }

  // Calls write(index, before, after) for each target, and publishes the results together.
  template <class Write>
  void commit(Write write) {
    // Readers wait for tables, so those go first.
    for (bool by_rows : {true, false}) {
      for (size_t index = 0; index < targets_.size(); ++index) {
        if (holds_[index].by_rows != by_rows) continue;
        write(index, *targets_[index].before, *targets_[index].after);
        finish(index);
      }
    }
    publish();
  }

 private:
  struct Hold {
    std::unique_lock<std::mutex> writer;
    std::unique_lock<std::shared_mutex> elements;
    bool versioned = false;
    bool by_rows = false;  // It changes in place, and snapshots get its old rows.
    std::vector<std::shared_ptr<OldRows>> old_rows;  // Those that snapshots hold, oldest first.
    std::shared_ptr<OldRows> newest;                 // For the snapshots that hold none yet.
  };

  void lock_in_order();
  void choose_places(bool hogwild);
  void save_old_rows(const Target& target, Hold& hold) const;
  void finish(size_t index);
  void publish();

  std::vector<Target> targets_;
  SmallVector<Hold> holds_;
  bool in_place_ = true;
};

}  // namespace plait
