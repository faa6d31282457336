#pragma once

#include "bindings/interpreter.h"

namespace plait {

void bind_lstm(nb::module_& module);

}  // namespace plait
