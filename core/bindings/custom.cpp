#include "bindings/custom.h"

#include "base/error.h"
#include "base/float_mode.h"
#include "bindings/arrays.h"
#include "graph/batch.h"

namespace plait {
namespace {

Type stacked(const Batch& batch, const Type& member) {
  return {Shape{int64_t(batch.size())} + member.shape, member.dtype};
}

nb::object stack(const Batch& batch, const Type& member, auto elements_of) {
  const auto array = std::make_shared<Array>(stacked(batch, member));
  for (size_t i = 0; i < batch.size(); ++i) {
    std::memcpy(array->data<std::byte>() + i * member.bytes(),
                batch.device().read(elements_of(i), member.bytes()), member.bytes());
  }
  return to_numpy(array, true);
}

// Calls the function with `arguments` and then the batch's inputs.
nb::object call_with_inputs(nb::handle function, const Batch& batch,
                            std::vector<nb::object> arguments) {
  for (size_t slot = 0; slot < batch[0].signature.operands.size(); ++slot) {
    arguments.push_back(stack(batch, *batch[0].signature.operands[slot],
                              [&](size_t i) { return batch[i].input<std::byte>(slot); }));
  }
  std::vector<PyObject*> pointers;
  for (const nb::object& argument : arguments) pointers.push_back(argument.ptr());
  FlushDenormals as_python_has_it(false);
  return call_python(function, pointers);
}

std::shared_ptr<Array> expect_array(nb::handle given, const Type& wanted, const char* role) {
  std::shared_ptr<Array> array = from_numpy(given);
  if (array->type == wanted) return array;
  fail(Fault::value, "expected ", role, " of shape ", wanted.shape, ", the batch first, got ",
       array->type.shape);
}

}  // namespace

Type Custom::infer(Signature& signature) const {
  signature.expect_operands(1, SIZE_MAX);
  signature.gain = Signature::Gain::much;
  // The members are stacked into arrays, so their operands must have the same types.
  for (const Type* operand : signature.operands) {
    signature.batch_key = hash_step(signature.batch_key, operand->id + 1);
  }
  signature.pure = false;
  return result_;
}

void Custom::forward(Batch& batch) const {
  WithPython inside;
  try {
    const auto outputs = expect_array(call_with_inputs(rule.attr("forward"), batch, {}),
                                      stacked(batch, result_), "forward to give an array");
    for (size_t i = 0; i < batch.size(); ++i) {
      batch.device().upload(batch[i].output(), outputs->data<std::byte>() + i * result_.bytes(),
                            result_.bytes());
    }
  } catch (const nb::python_error& error) {
    // Ctrl-C and a lack of memory stop the whole evaluation. Other errors spoil only their node.
    if (batch.reporting || !error.matches(PyExc_Exception) || error.matches(PyExc_MemoryError))
      throw;
    fail(Fault::value, "forward raised");
  }
}

void Custom::backward(Batch& batch) const try {
  WithPython inside;
  const nb::list gradients(
      call_with_inputs(rule.attr("backward"), batch,
                       {stack(batch, result_, [&](size_t i) { return batch[i].gradient(); }),
                        stack(batch, result_, [&](size_t i) { return batch[i].output(); })}));
  const auto& operands = batch[0].signature.operands;
  if (gradients.size() != operands.size()) {
    fail(Fault::value, "expected backward to give ", operands.size(),
         " gradients, one for each input, got ", gradients.size());
  }
  for (size_t slot = 0; slot < operands.size(); ++slot) {
    const Type& type = *operands[slot];
    if (gradients[slot].is_none() || type.dtype != DType::float32) continue;
    const auto given = expect_array(gradients[slot], stacked(batch, type), "a gradient");
    float* uploaded = batch.temporary(given->type.size);
    batch.device().upload(uploaded, given->data(), given->type.bytes());
    Copy& copy = new_command<Copy>();
    for (size_t i = 0; i < batch.size(); ++i) {
      copy.add_run(uploaded + i * type.size, batch[i].destination(slot), type.size);
    }
    batch.device().submit(copy);
  }
} catch (const Error& error) {
  throw error.in(name);
}

}  // namespace plait
