#pragma once

#include <unordered_set>

#include "base/process.h"
#include "bindings/interpreter.h"
#include "bindings/views.h"
#include "graph/numbering.h"

namespace plait {

// A tape and its evaluator, as Python holds them: one thread at a time, and closable.
class Graph {
 public:
  Graph(std::shared_ptr<Pool> pool, bool with_gradients, bool batching, bool passes);

  // The right to use the graph, for a scope. It waits for other threads, and throws if closed.
  class Use {
   public:
    explicit Use(Graph& graph, bool even_if_closed = false) : graph_(graph) {
      if (graph.starving_ || !graph.try_to_take()) graph.wait_for_turn();
      if (!graph.evaluator_ && !even_if_closed) graph.refuse_closed();
    }
    ~Use() { graph_.user_.store(0, std::memory_order_release); }
    Use(const Use&) = delete;

   private:
    Graph& graph_;
  };

  // The same for a scope that runs no Python code and keeps the GIL, which shuts other threads out.
#ifdef Py_GIL_DISABLED
  using BriefUse = Use;
#else
  struct BriefUse {
    explicit BriefUse(Graph& graph) {
      if (graph.user_.load(std::memory_order_acquire) != 0 || !graph.evaluator_) graph.wait_out();
    }
  };
#endif

  using Place = Numbering::Place;

  // These need a Use.
  // Throws if the tensor has been cut off the tape.
  [[gnu::always_inline]] Ref find(const Place& place) const {
    return numbering_.is_current(place) ? place.ref : find_older(place);
  }
  Tape& tape() { return tape_; }
  [[gnu::always_inline]] const Tape::Input& parameter(nb::handle owner,
                                                      const std::shared_ptr<Weights>& weights,
                                                      bool by_rows, bool trains) {
    // A model's weights have consecutive ids, and so different places.
    Recent& recent = recent_[(weights->id + by_rows * recent_.size() / 2) % recent_.size()];
    const uint64_t stamp = recent_epoch_ << 2 | by_rows << 1 | trains;
    if (recent.owner != owner.ptr() || recent.stamp != stamp) [[unlikely]] {
      recent.leaf = add_parameter(owner, weights, by_rows, trains);
      recent.owner = owner.ptr(), recent.stamp = stamp;
    }
    return recent.leaf;
  }
  nb::handle parameter_at(uint32_t source) const { return parameters_[source]; }
  Evaluator& evaluator() { return *evaluator_; }
  // Counts new tensors of the user's, and gives their place.
  Place add_handle(Ref ref, size_t count = 1) {
    tape_[ref.node].handles += uint32_t(count);
    return numbering_.place_of(ref);
  }
  uint64_t shift_of(NodeId id) const { return numbering_.shift_of(id); }
  // The request is made from this graph's own tensors, whose views are needed if it has targets.
  // Other Python threads may run meanwhile.
  GradientResult backward(GradientRequest request, std::span<const Views::Id> seeds = {},
                          std::span<const Views::Id> targets = {});
  // This leaf was computed from parameters, in the way that `how` says, but cannot pass a gradient
  // on to them. A backward pass that reaches it throws.
  void note_lost_gradient(NodeId leaf, const char* how);
  void refuse_lost_gradient(NodeId leaf) const;
  // Whether it checks each value, and so needs them all.
  bool checks_finite() const { return finite_check_.has_value(); }

  // These take a Use of their own.
  void evaluate();
  // Computes what is new, and throws unless it is finite. Backward then checks its gradients too.
  void check_finite(std::string origin);
  // A copy of a tensor's value, on the host or on the tensor's own device.
  std::shared_ptr<Array> read(const Place& place, bool to_host = true);
  // The same for a tensor that will not be read again, whose buffer may then need no copy.
  std::shared_ptr<Array> take(const Place& place);
  // The same with no copy between: it calls convert(type, the elements on the host, to).
  using Conversion = void (*)(const Type&, const std::byte*, void*);
  void read_with(const Place& place, Conversion convert, void* to);
  // A length that the tape can be cut back to cheaply.
  size_t checkpoint();
  void truncate(NodeId length);
  // Empties a small graph for another use, in which it need not plan its operations again. Its
  // tensors become stale. For any other graph this does nothing, and gives false.
  bool restart();
  // Makes every value pending again, to be computed from the newest weights.
  void forget();
  void set_input(const Place& input, std::shared_ptr<Array> array);
  void release_weights(bool renewable);
  // Null if it can no longer use any weights, or has used none and is not to `open` a snapshot.
  std::shared_ptr<WeightSnapshot> snapshot(bool open = true);
  // From now on it reads the weights that another graph reads, or the newest if that reads none.
  void share_weights_of(Graph& other, bool open = true);
  void close(std::string reason);
  bool closed();
  Evaluator::Counts counts();

  // A tensor has died. Any thread may say so at any time.
  void drop_handle(const Place& place) noexcept {
#ifndef Py_GIL_DISABLED
    // The GIL keeps other threads from taking the graph meanwhile.
    if (user_.load(std::memory_order_acquire) == 0 && evaluator_ && numbering_.is_current(place)) {
      return evaluator_->drop_handle(place.ref.node);
    }
#endif
    take_and_drop_handle(place);
  }

  // What to do instead of combining its tensors with another graph's, if not the usual advice.
  std::string advice_on_mixing;

  // Hooks, which need a Use. They are called before a read that would have to compute, after all
  // that was pending has been computed, and with each operation's result.
  nb::object before_computing;
  nb::object after_computing;
  nb::object after_recording;

  // These need a Use. The nodes of constants that were computed outside a graph, by their
  // histories.
  struct Replayed {
    Ref ref;
    bool has_value;  // Whether its value is the constant's own, and not computed again.
  };
  std::unordered_map<uint64_t, Replayed> replayed;
  Views views;

  // No other graph has this number, and a graph gets a new one when it restarts.
  uint64_t serial = ++serials_;

  // Whether a compiled function may record its fused nodes here, in place of what it says.
  std::atomic<bool> takes_programs;
  const bool runs_passes;
  bool is_trace = false;  // Of a function that is being compiled.
  // For a trace: whether the function may have acted on the length of some axis.
  bool has_shown_lengths = false;

 private:
  struct LostGradient {
    NodeId leaf;
    std::string message;
  };

  // The leaf of a parameter that was used lately.
  struct Recent {
    PyObject* owner = nullptr;
    uint64_t stamp;  // Packs `recent_epoch_`, whether it is read by rows, and whether it trains.
    Tape::Input leaf;
  };

  // The caller holds the GIL if there is one, and then needs no atomic exchange, which is slow.
  bool try_to_take() {
#ifdef Py_GIL_DISABLED
    uint64_t nobody = 0;
    return user_.compare_exchange_strong(nobody, thread_number());
#else
    if (user_.load(std::memory_order_acquire) != 0) return false;
    user_.store(thread_number(), std::memory_order_relaxed);
    return true;
#endif
  }
  [[gnu::noinline]] Tape::Input add_parameter(nb::handle owner,
                                              const std::shared_ptr<Weights>& weights, bool by_rows,
                                              bool trains);
  [[gnu::noinline]] Ref find_older(const Place& place) const;
  [[gnu::noinline]] void wait_for_turn();
  [[gnu::noinline]] void wait_out() { const Use use(*this); }
  [[gnu::noinline]] void take_and_drop_handle(const Place& place) noexcept;
  [[noreturn]] void refuse_closed();
  void forget_recent() { ++recent_epoch_; }
  void start_over();
  void drop_from(NodeId first, SmallVector<nb::object>& dropped);
  void drop_handle_at(const Place& place);
  bool prepare_to_compute();
  void with_value(const Place& place, auto use_value);
  std::shared_ptr<Array> copy_out(Ref ref, Device& target) const;
  void reclaim(std::unique_ptr<Compaction>& compaction);

  static inline std::atomic<uint64_t> serials_{0};

  Tape tape_;
  std::optional<Evaluator> evaluator_;
  std::optional<FiniteCheck> finite_check_;
  std::vector<nb::object> parameters_;  // By source on the tape.
  std::vector<LostGradient> lost_gradients_;
  std::array<Recent, 128> recent_;
  uint64_t recent_epoch_ = 0;  // Raising it forgets all of those.
  std::atomic<uint64_t> user_{0};
  std::atomic<bool> starving_{false};  // Some thread has long waited for its turn.
  Numbering numbering_;
  uint64_t first_since_restart_ = 0;  // A serial number.
  CompactionTrigger trigger_;
  std::string closed_reason_;
  Evaluator::Counts final_counts_;
  std::mutex dropped_mutex_;
  std::atomic<bool> any_dropped_{false};
  std::vector<Place> dropped_;  // While another thread, or an outer call, had the graph.
};

}  // namespace plait
