// When the engine shares kernels with other cores, on a made-up machine with a made-up clock.
#include <cstdlib>
#include <iostream>
#include <random>

#include "base/sharing_trials.h"

namespace plait {
namespace {

// Trains for that long, on steps of uneven work. Gives the speed as a share of the better way's.
double train(SharingTrials& trials, double seconds, double step_seconds, double gain) {
  static std::mt19937 random(0);
  std::uniform_real_distribution<double> uniform;
  double spent = 0, least = 0;
  while (spent < seconds) {
    const double size = 0.5 + uniform(random);
    // Other load adds a little to every step, and much to a few.
    const double noise = uniform(random) < 0.01 ? 5 : 1 + 0.1 * uniform(random);
    for (const double part : {0.3, 0.6, 0.1}) {
      const double alone = step_seconds * size * part * noise;
      const double time = trials.shares() ? alone / gain : alone;
      trials.note(size_t(1e7 * size), SharingTrials::Seconds(time));
      spent += time, least += alone / std::max(gain, 1.0);
    }
  }
  return least / spent;
}

void expect_at_least(double speed, double least, double step_seconds, double gain) {
  if (speed >= least) return;
  std::cerr << "with steps of " << step_seconds << " s and a gain of " << gain << ", the speed was "
            << speed << '\n';
  std::_Exit(1);
}

void it_keeps_near_the_faster_way() {
  for (const double step : {2e-4, 4e-3, 3e-2}) {
    for (const double gain : {0.5, 0.87, 0.96, 1.0, 1.05, 1.5, 4.0}) {
      SharingTrials trials;
      expect_at_least(train(trials, 600, step, gain), 0.98, step, gain);
    }
  }
}

void it_follows_a_machine_that_changes() {
  SharingTrials trials;
  for (const double gain : {1.5, 0.87, 1.5, 0.87}) {
    train(trials, 20, 4e-3, gain);
    expect_at_least(train(trials, 100, 4e-3, gain), 0.98, 4e-3, gain);
  }
}

}  // namespace
}  // namespace plait

int main() {
  plait::it_keeps_near_the_faster_way();
  plait::it_follows_a_machine_that_changes();
}
