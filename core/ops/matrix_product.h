#pragma once

#include "graph/primitive.h"

namespace plait {

// What the products have in common: they run as rows times a matrix, plus an optional addend.
//
// A pass may merge products of the same rows into one node with several results. The operands of
// each further product, but for the rows, then follow those of the first.
class MatrixProduct : public Primitive {
 public:
  enum Attribute { merged };  // How many products there are after the first.
  static constexpr size_t addend_slot = 2;

  explicit MatrixProduct(std::string name) : Primitive(std::move(name), {"merged"}) {}

  Type infer(Signature& signature) const override;
  void forward(Batch& batch) const override;
  void backward(Batch& batch) const final;
  // The matrix's gradient, as one product over all the rows that met it.
  void backward_deferred(Batch& batch) const final;

  struct Plan {
    // Where one of a node's products starts in each operand. Stacks of matrices have several.
    struct Group {
      size_t rows = 0, matrix = 0, addend = 0;
    };

    size_t matrix_of(size_t part) const { return part == 0 ? matrix_slot : first_slot_of(part); }
    size_t addend_of(size_t part) const { return first_slot_of(part) + 1; }
    size_t first_slot_of(size_t part) const { return 1 + part * (1 + has_addend); }

    size_t rows_slot = 0, matrix_slot = 1;
    bool transposed = false;
    size_t rows = 0, inner = 0, columns = 0;
    std::vector<Group> groups = {{}};
    size_t addend_step = 0;  // Between rows.
    bool has_addend = false;
    // Which products share a batch, when the matrix is the same for every example.
    enum class Batching { not_shared, by_matrix, by_size } batching = Batching::not_shared;
  };

 protected:
  // Checks the first product, which has that many operands, and calls `adopt` with its plan.
  virtual Type plan_one(Signature& signature, size_t operands) const = 0;
  static void adopt(Signature& signature, Plan plan);
};

}  // namespace plait
