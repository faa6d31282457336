// What a back end provides. Code above this interface never reads or writes a tensor's bytes: it
// only works out addresses.
#pragma once

#include <functional>
#include <string>

#include "backend/commands.h"
#include "base/workers.h"

namespace plait {

struct Attention;

// Any thread may use a device. Calls take effect in the order in which they are made, though
// perhaps not before the next wait. Only an Evaluation's calls may overlap with other threads'.
//
// Where a command is said to throw on an index, a device may instead throw at the next wait.
class Device {
 public:
  // How the scheduler should form batches for this device.
  struct Policy {
    // Whether each batch costs a launch. Then every operation waits for others of its kind, and
    // products batch even if they share no matrix.
    bool save_launches;
    // A weight's gradient is computed whenever this many of its input rows have gathered.
    size_t rows_per_weight_gradient;
  };

  // The name is the one that users give, such as "cuda:0". The number is a compact stand-in for it
  // in this process: 0 for the host, and for the others the order in which they were opened.
  explicit Device(std::string name = "cpu", size_t number = 0)
      : name(std::move(name)), number(number) {}
  virtual ~Device() = default;

  bool is_host() const { return number == 0; }

  // Holds this device's arrays, and the values of graphs that are given no other pool.
  virtual const std::shared_ptr<Pool>& pool() = 0;
  virtual Policy policy() const = 0;

  virtual void submit(const Map&) = 0;
  // A back end need not have this command.
  virtual bool has_lstm_cells() const { return false; }
  virtual void submit(const LstmCells&) {}
  virtual void submit(const Copy&) = 0;
  virtual void submit(const Gather&) = 0;
  virtual void submit(const Sum&) = 0;
  virtual void submit(const Reduce&) = 0;
  virtual void submit(const Sort&) = 0;
  virtual void submit(const Scan&) = 0;
  virtual void submit(const Normalize&) = 0;
  virtual void submit(const Product&) = 0;
  // Only the host has this command. Elsewhere attention is made of the others.
  virtual void submit(const Attention&) {}
  // As `submit`, for sums of outer products, but the device may go on to later commands meanwhile.
  // It comes after `earlier`. Until its own ticket ends, nothing else may write its operands or use
  // its results.
  virtual Ticket start(const Product& command, Ticket /*earlier*/) { return submit(command), 0; }
  virtual void submit(const Update&) = 0;
  // This one waits, since the host needs the sums.
  virtual void measure(const SumSquares&) = 0;

  virtual void zero(void* to, size_t bytes) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void upload(void* to, const void* from_host, size_t bytes) = 0;
  // An address at which this Evaluation's commands can read these bytes of the host's.
  virtual const std::byte* stage(const void* on_host, size_t bytes) = 0;
  // Waits, and gives the bytes in the host's memory. They last until this thread's next read.
  virtual const std::byte* read(const void* from, size_t bytes) = 0;
  virtual void wait() = 0;
  // Starts what the calling thread has queued, and puts other threads' later calls after it.
  virtual void flush() noexcept {}

  const std::string name;
  const size_t number;
};

// The device of that name, which the first call makes with make(its number). It stays open until
// the process ends.
Device& open_device(std::string_view name,
                    const std::function<std::unique_ptr<Device>(size_t)>& make);
Device* find_device(size_t number);
inline constexpr size_t most_devices = 64;

// A scope in which the calling thread works on memory of its own. When the scope ends, its
// commands are sent to the devices together.
class Evaluation {
 public:
  Evaluation() { ++depth_; }
  ~Evaluation();
  Evaluation(const Evaluation&) = delete;

  static bool is_open() { return depth_ > 0; }

 private:
  static inline thread_local size_t depth_ = 0;
};

// The processor, which runs each command at once so that its data stay in cache.
Device& host();

// The calling thread's own command of one kind, emptied. Its lists keep their memory. If this
// were inlined, the compiler would look the thread's storage up again at each use of the command.
template <class Command>
[[gnu::noinline]] Command& new_command() {
  thread_local Command command;
  command.clear();
  return command;
}

}  // namespace plait
