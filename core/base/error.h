#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace plait {

// Which Python exception an error becomes.
enum class Fault { value, type, index, state, arithmetic, memory };

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& text) : std::runtime_error(text), fault(fault) {}

  // The same error, opened with the operation that met it, unless it names one already.
  Error in(const std::string& operation) const {
    return what()[0] == '[' ? *this : Error(fault, "[" + operation + "] " + what());
  }

  Fault fault;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  throw Error(fault, text.str());
}

}  // namespace plait
