#include "bindings/graph.h"

#include <thread>

#include "base/error.h"
#include "ops/registry.h"

namespace plait {

Graph::Graph(std::shared_ptr<Pool> pool, bool with_gradients, bool batching, bool passes)
    : takes_programs(passes),
      runs_passes(passes),
      tape_(with_gradients, *find_device(pool->settings().first->device_number()),
            find_primitive("cast")),
      evaluator_(std::in_place, tape_, std::move(pool), Evaluator::Settings{batching, passes}) {}

void Graph::wait_for_turn() {
  // A thread that lets go of the GIL only while it has the graph would otherwise keep the graph for
  // ever, so it stands aside for longer than the others sleep.
  if (starving_.exchange(false)) {
    const WithoutPython idle;
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
  for (int tries = 0;; ++tries) {
    if (try_to_take()) return;
    const uint64_t user = user_;
    if (user == 0) continue;
    if (user == thread_number()) {
      fail(Fault::state,
           "the graph is being evaluated, so a custom operation or a signal handler cannot use it");
    }
    if (lost_in_fork(user)) {
      fail(Fault::state, "another thread was using this graph when the process forked");
    }
    if (tries >= 8) starving_ = true;
    WithoutPython idle;
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(tries, 200)));
  }
}

void Graph::refuse_closed() {
  const std::string reason = closed_reason_;
  user_ = 0;  // A Use that throws is never destroyed.
  fail(Fault::state, reason);
}

Tape::Input Graph::add_parameter(nb::handle owner, const std::shared_ptr<Weights>& weights,
                                 bool by_rows, bool trains) {
  const Ref leaf = tape_.parameter(weights, by_rows, trains);
  const uint32_t source = tape_[leaf.node].source;
  if (source >= parameters_.size()) parameters_.resize(source + 1);
  if (!parameters_[source]) parameters_[source] = nb::borrow(owner);
  return tape_.input(leaf);
}

void Graph::take_and_drop_handle(const Place& place) noexcept try {
  if (try_to_take()) {
    if (evaluator_) drop_handle_at(place);
    user_.store(0, std::memory_order_release);
  } else {
    std::lock_guard lock(dropped_mutex_);
    dropped_.push_back(place);
    any_dropped_ = true;
  }
} catch (const std::bad_alloc&) {
  // The node counts as held until the graph goes.
}

void Graph::drop_handle_at(const Place& place) {
  if (const std::optional<Ref> ref = numbering_.find(place)) evaluator_->drop_handle(ref->node);
}

// Says whether there is enough to do to be worth leaving Python for.
bool Graph::prepare_to_compute() {
  if (any_dropped_) {
    std::lock_guard lock(dropped_mutex_);
    for (const Place& place : dropped_) drop_handle_at(place);
    dropped_.clear();
    any_dropped_ = false;
  }
  return evaluator_->pending_work() >= work_worth_leaving;
}

void Graph::evaluate() {
  nb::object hook;
  {
    std::unique_ptr<Compaction> compaction;
    Use use(*this);
    if (!evaluator_->has_pending()) return;
    hook = after_computing;
    WithoutPython outside(prepare_to_compute());
    evaluator_->evaluate();
    reclaim(compaction);
  }
  if (hook) call_python_with(hook);
}

// Call it after an evaluation. The compaction may hold custom operations, which are Python's
// objects, so the caller keeps it until it has Python again and its Use has ended.
void Graph::reclaim(std::unique_ptr<Compaction>& compaction) {
  if (evaluator_->has_pending() || !trigger_.is_due(tape_)) return;
  compaction = std::make_unique<Compaction>(tape_);
  Numbering numbering = numbering_.keeping(compaction->survivors(), tape_.size());
  evaluator_->compact(*compaction);
  numbering_ = std::move(numbering);
  forget_recent();
  // Every parameter survives, in order, and its place among the sources can only fall.
  auto owner = parameters_.begin();
  for (size_t source = 0; source < tape_.sources().size(); ++source) {
    if (!tape_.sources()[source].weights) continue;
    while (!*owner) ++owner;
    const nb::handle moved = (owner++)->release();
    parameters_[source] = nb::steal(moved);
  }
  trigger_.restart(tape_);
}

void Graph::check_finite(std::string origin) {
  evaluate();
  Use use(*this);
  if (!finite_check_) finite_check_.emplace(tape_);
  finite_check_->check_values(std::move(origin));
}

void Graph::with_value(const Place& place, auto use_value) {
  nb::object hook;
  {
    Use use(*this);
    if (tape_[find(place).node].state == Node::State::pending) hook = before_computing;
  }
  if (hook) call_python_with(hook);
  {
    std::unique_ptr<Compaction> compaction;
    Use use(*this);
    const bool computes = tape_[find(place).node].state != Node::State::ready;
    hook = computes ? after_computing : nb::object();
    WithoutPython outside(prepare_to_compute() && computes);
    if (computes) {
      evaluator_->evaluate();
      reclaim(compaction);  // Before the node can throw, so that failing reads free memory too.
    }
    const Ref ref = find(place);
    evaluator_->compute(ref.node);
    use_value(ref);
  }
  if (hook) call_python_with(hook);
}

std::shared_ptr<Array> Graph::read(const Place& place, bool to_host) {
  std::shared_ptr<Array> copy;
  with_value(place, [&](Ref ref) { copy = copy_out(ref, to_host ? host() : *ref.type->device); });
  return copy;
}

std::shared_ptr<Array> Graph::take(const Place& place) {
  std::shared_ptr<Array> array;
  with_value(place, [&](Ref ref) {
    Device& device = *ref.type->device;
    Block block = evaluator_->take_value(ref);
    array = block.data() ? std::make_shared<Array>(*ref.type, device, std::move(block))
                         : copy_out(ref, device);
  });
  return array;
}

void Graph::read_with(const Place& place, Conversion convert, void* to) {
  with_value(place, [&](Ref ref) {
    const WithoutPython waiting(!ref.type->device->is_host());
    convert(*ref.type, tape_.read(ref), to);
  });
}

std::shared_ptr<Array> Graph::copy_out(Ref ref, Device& target) const {
  const std::byte* value = tape_[ref.node].value;
  if (target.is_host() || !value) {
    const WithoutPython waiting(!ref.type->device->is_host());
    return Array::from_host(*ref.type, tape_.read(ref), target);
  }
  auto copy = std::make_shared<Array>(*ref.type, target);
  target.copy(copy->data(), value + ref.offset * item_size(ref.type->dtype), ref.type->bytes());
  return copy;
}

GradientResult Graph::backward(GradientRequest request, std::span<const Views::Id> seeds,
                               std::span<const Views::Id> targets) {
  if (finite_check_) request.check = &*finite_check_;
  request.are_views.assign(targets.begin(), targets.end());
  prepare_to_compute();
  WithoutPython outside(tape_.work() >= work_worth_leaving);
  GradientResult result = targets.empty()
                              ? evaluator_->backward(request)
                              : views.backward(tape_, *evaluator_, request, seeds, targets);
  for (NodeId leaf : result.constants) {
    if (request.parameters) refuse_lost_gradient(leaf);
  }
  return result;
}

void Graph::refuse_lost_gradient(NodeId leaf) const {
  const auto lost = std::ranges::lower_bound(lost_gradients_, leaf, {}, &LostGradient::leaf);
  if (lost != lost_gradients_.end() && lost->leaf == leaf) fail(Fault::state, lost->message);
}

void Graph::note_lost_gradient(NodeId leaf, const char* how) {
  const nb::str line(call_python(nb::module_::import_("plait._base").attr("calling_line"), {}));
  lost_gradients_.push_back(
      {leaf, std::string("expected a loss whose gradient can reach its parameters, got one that "
                         "depends on a tensor computed outside any graph, ") +
                 how + ". It is used at " + line.c_str() +
                 "; compute it inside the graph, or use plait.stop_gradient(x) if it is meant to "
                 "be a constant"});
}

// The passes run now, so that none of their changes will lie across the cut.
size_t Graph::checkpoint() {
  Use use(*this);
  evaluator_->rewrite();
  return tape_.size();
}

// Call it just before the tape is cut. Python's objects go after the Use, as in `close`.
void Graph::drop_from(NodeId first, SmallVector<nb::object>& dropped) {
  const auto is_kept = [&](const Tape::Source& source) { return source.leaf.node < first; };
  const size_t kept =
      std::ranges::partition_point(tape_.sources(), is_kept) - tape_.sources().begin();
  dropped.reserve(parameters_.size());
  numbering_.keep_first(first, tape_.size());
  for (; parameters_.size() > kept; parameters_.pop_back()) {
    dropped.push_back(std::move(parameters_.back()));
  }
  forget_recent();
  views.truncate(first);
  std::erase_if(lost_gradients_, [&](const LostGradient& lost) { return lost.leaf >= first; });
  std::erase_if(replayed, [&](const auto& entry) { return entry.second.ref.node >= first; });
}

void Graph::truncate(NodeId length) {
  SmallVector<nb::object> dropped;
  Use use(*this);
  if (length >= tape_.size()) return;
  evaluator_->require_kept_values();
  drop_from(length, dropped);
  evaluator_->truncate(length);
}

bool Graph::restart() {
  SmallVector<nb::object> dropped;
  Use use(*this, true);
  if (!evaluator_ || after_recording || finite_check_ || !evaluator_->worth_reusing()) return false;
  drop_from(0, dropped);
  evaluator_->restart();
  first_since_restart_ = numbering_.serial_of(0);
  serial = ++serials_;
  return true;
}

Ref Graph::find_older(const Place& place) const {
  if (const std::optional<Ref> ref = numbering_.find(place)) return *ref;
  if (place.serial() < first_since_restart_) {
    fail(Fault::state, "the expression is stale: it was made before the last renew_cg()");
  }
  fail(Fault::state, "the expression is stale: the graph has been reverted to before it was made");
}

void Graph::forget() {
  Use use(*this);
  start_over();
}

void Graph::start_over() {
  tape_.require_weights();
  evaluator_->forget();
  tape_.release_weights(true);
  forget_recent();
}

void Graph::set_input(const Place& input, std::shared_ptr<Array> array) {
  Use use(*this);
  start_over();
  tape_.replace_input(find(input), std::move(array));
}

void Graph::release_weights(bool renewable) {
  Use use(*this, true);
  if (!evaluator_) return;
  WithoutPython outside(prepare_to_compute());
  evaluator_->evaluate();
  forget_recent();
  renewable ? tape_.renew_weights() : tape_.release_weights(false);
}

std::shared_ptr<WeightSnapshot> Graph::snapshot(bool open) {
  Use use(*this, true);
  return evaluator_ && !tape_.weights_ended() && (open || tape_.has_snapshot()) ? tape_.snapshot()
                                                                                : nullptr;
}

void Graph::share_weights_of(Graph& other, bool open) {
  std::shared_ptr<WeightSnapshot> shared = other.snapshot(open);
  if (tape_.size() > 0) release_weights(true);
  Use use(*this, true);
  if (evaluator_ && !tape_.weights_ended()) tape_.share_snapshot(std::move(shared));
}

void Graph::close(std::string reason) {
  // Python objects go only after the Use has, since their finalisers may come back here.
  std::vector<nb::object> parameters;
  std::vector<std::shared_ptr<const Primitive>> primitives;
  Use use(*this, true);
  if (!evaluator_) return;
  for (size_t id = 0; id < tape_.signatures.size(); ++id) {
    if (!tape_.signatures[id].pure) primitives.push_back(tape_.signatures[id].primitive);
  }
  parameters.swap(parameters_);
  closed_reason_ = std::move(reason);
  final_counts_ = evaluator_->counts();
  evaluator_.reset();
  views = {};
  tape_.clear();
}

bool Graph::closed() {
  Use use(*this, true);
  return !evaluator_;
}

Evaluator::Counts Graph::counts() {
  Use use(*this, true);
  return evaluator_ ? evaluator_->counts() : final_counts_;
}

}  // namespace plait
