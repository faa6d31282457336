// What a back end provides. Code above this interface never reads or writes a tensor's bytes: it
// only works out addresses.
#pragma once

#include "backend/commands.h"

namespace plait {

// Any thread may use a device. Each thread's calls take effect in the order that it makes them,
// though perhaps not before it next waits.
class Device {
 public:
  // How the scheduler should form batches for this device.
  struct Policy {
    // Whether a product waits for others even if they share no matrix, to save on launches.
    bool batch_all_products;
    // A weight's gradient is computed whenever this many of its input rows have gathered.
    size_t rows_per_weight_gradient;
  };

  virtual ~Device() = default;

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
  virtual void submit(const Update&) = 0;
  // This one waits, since the host needs the sums.
  virtual std::vector<double> measure(const SumSquares&) = 0;

  virtual void zero(void* to, size_t bytes) = 0;
  virtual void copy(void* to, const void* from, size_t bytes) = 0;
  virtual void upload(void* to, const void* from_host, size_t bytes) = 0;
  // An address at which the next command can read these few bytes of the host's.
  virtual const std::byte* stage(const void* on_host, size_t bytes) = 0;
  // Waits, and gives the bytes in the host's memory. They last until this thread's next read.
  virtual const std::byte* read(const void* from, size_t bytes) = 0;
  virtual void wait() = 0;
};

// The processor, which runs each command at once so that its data stay in cache.
Device& host();

// The calling thread's own command of one kind, emptied. Its lists keep their memory.
template <class Command>
Command& new_command() {
  thread_local Command command;
  command.clear();
  return command;
}

}  // namespace plait
