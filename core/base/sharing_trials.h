#pragma once

#include <algorithm>
#include <array>
#include <chrono>

namespace plait {

// Finds out whether sharing small kernels with other cores pays for one thread's work. That depends
// on things that no program can ask, such as whether a virtual machine's cores share a cache just
// now. So from time to time it runs turns of each way, and keeps the faster.
class SharingTrials {
 public:
  using Seconds = std::chrono::duration<double>;

  bool shares() const { return keeps_sharing_ != is_challenging_; }

  // Notes a computation of that many multiply-adds.
  void note(size_t work, Seconds time) {
    if (rest_ > Seconds()) {
      rest_ -= time;
      return;
    }
    turn_work_ += double(work), turn_time_ += time;
    if (++turn_length_ % computations_a_round == 0 && turn_time_ >= shortest_turn) end_turn();
  }

 private:
  // A turn has whole training steps, whether they are of one, two, three or four computations.
  static constexpr size_t computations_a_round = 12, most_pairs = 5;
  static constexpr Seconds shortest_turn{0.01};
  // Trials lose at most this share of the time.
  static constexpr double budget = 0.004;

  void end_turn() {
    const double cost = turn_time_.count() / turn_work_;
    if (is_challenging_) {
      const double ratio = ratios_[pairs_++] = cost / usual_cost_;
      lost_ += turn_time_ * std::max(0.0, 1 - 1 / ratio);
      const bool is_clearly_slower = pairs_ == 1 && ratio > 1.2;
      if (is_clearly_slower || pairs_ == most_pairs) end_trial();
    }
    usual_cost_ = cost;
    is_challenging_ = !is_challenging_;
    turn_work_ = 0, turn_time_ = {}, turn_length_ = 0;
  }

  // The median, since other load on the machine may spoil any one turn.
  void end_trial() {
    std::sort(ratios_.begin(), ratios_.begin() + pairs_);
    const bool changes = ratios_[pairs_ / 2] < 1;
    keeps_sharing_ = keeps_sharing_ != changes;
    rest_ = std::max(changes ? Seconds() : lost_ / budget, 50 * turn_time_);
    pairs_ = 0, lost_ = {};
  }

  bool keeps_sharing_ = true;
  bool is_challenging_ = false;  // Whether this turn tries the other way.
  Seconds rest_{0.05};           // Of computing, until the next trial.
  double turn_work_ = 0;
  Seconds turn_time_{};
  size_t turn_length_ = 0;
  double usual_cost_ = 0;                    // The time for each multiply-add, in the turn before.
  std::array<double, most_pairs> ratios_{};  // Of the other way's cost to the usual one.
  size_t pairs_ = 0;
  Seconds lost_{};
};

}  // namespace plait
