// Picking entries by a tensor of indices, and reducing the entries that share an index.
#include <bit>
#include <numeric>

#include "base/error.h"
#include "graph/batch.h"
#include "ops/registry.h"
#include "ops/tiling.h"

namespace plait {
namespace {

void expect_integer_indices(const Signature& signature) {
  signature.expect_operands(2, 2);
  if (const DType dtype = signature.operands[1]->dtype; dtype != DType::int64) {
    fail(Fault::type, "expected integer indices, got ", dtype_name(dtype),
         dtype == DType::boolean ? "; to apply a mask, use where" : "");
  }
}

// The member's plan is the extents of `whole`.
void add_item(Gather& command, const Member& member, const void* whole, const void* picked) {
  const Signature& signature = member.signature;
  command.items.push_back({static_cast<std::byte*>(const_cast<void*>(whole)),
                           static_cast<std::byte*>(const_cast<void*>(picked)),
                           member.input<int64_t>(1), signature.size(1),
                           signature.plan<AxisExtents>(), signature.indices->wraps,
                           signature.operands[0]->storage});
}

// Rounding builds up when floats are added to one place one after another, as a scatter adds them.
// Whether some line of the member's indices, which have these extents, may repeat one too often.
bool repeats_an_index_often(const Member& member, AxisExtents of_indices) {
  constexpr size_t most_repeats = 256;
  const auto [outer, count, inner] = of_indices;
  if (count <= most_repeats) return false;
  const int64_t* index = member.read_indices().data();
  // In a long axis, several entries share a counter.
  const size_t mask = std::bit_ceil(std::min(count, member.signature.indices->length)) - 1;
  std::vector<uint32_t> counters;
  // `most` is a power of two. An early exit would halve the loop's speed.
  const auto repeats = [&, count = count, inner = inner](const int64_t* line, size_t stride,
                                                         uint32_t most) {
    counters.assign((mask + 1) * inner, 0);
    uint32_t bits = 0;
    for (size_t at = 0; at < count; at += stride) {
      for (size_t column = 0; column < inner; ++column) {
        bits |= counters[(size_t(line[at * inner + column]) & mask) * inner + column]++;
      }
    }
    return bits >= most;
  };
  // Counting costs as much as the scatter, so a short line is counted only if a sample repeats.
  constexpr size_t sample_stride = 17;
  for (size_t group = 0; group < outer; ++group, index += count * inner) {
    if (count <= 16 * most_repeats && !repeats(index, sample_stride, 4)) continue;
    if (repeats(index, 1, most_repeats)) return true;
  }
  return false;
}

bool repeats_an_index_often(const Member& member) {
  return repeats_an_index_often(member, {1, member.signature.size(1), 1});
}

// The order that brings equal indices together, by counting unless the axis is far longer.
std::vector<uint32_t> sorted_positions(std::span<const int64_t> indices, size_t length) {
  std::vector<uint32_t> order(indices.size());
  if (length > 8 * indices.size()) {
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](uint32_t position) { return indices[position]; });
    return order;
  }
  std::vector<uint32_t> starts(2 * length);  // Negative indices come first.
  for (int64_t index : indices) ++starts[index + length];
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), 0u);
  for (uint32_t at = 0; at < indices.size(); ++at) order[starts[indices[at] + length]++] = at;
  return order;
}

// A scatter as one Sum for each entry, which stays accurate however many terms it has.
// destination_of(entry) takes the entry's number among those of all the outer groups.
void scatter_by_sums(const Batch& batch, AxisExtents extents, std::span<const int64_t> indices,
                     const float* picked, auto destination_of) {
  const auto [outer, length, inner] = extents;
  const std::vector<uint32_t> order = sorted_positions(indices, length);
  const auto index_at = [&](uint32_t position) { return indices[position]; };
  Sum& sum = new_command<Sum>();
  for (size_t group = 0; group < outer; ++group, picked += indices.size() * inner) {
    for (size_t at = 0; at < order.size(); ++at) {
      const int64_t index = index_at(order[at]);
      if (at == 0 || index != index_at(order[at - 1])) {
        sum.items.push_back({destination_of((group + (index < 0)) * length + index), inner, 0});
      }
      ++sum.items.back().count;
      sum.terms.push_back(picked + order[at] * inner);
    }
  }
  batch.device().submit(sum);
}

// Adds `picked` into `whole`, now or as an item of `command`.
void scatter(const Batch& batch, Gather& command, const Member& member, float* whole,
             const float* picked) {
  if (command.dtype != DType::float32 || !repeats_an_index_often(member)) {
    return add_item(command, member, whole, picked);
  }
  const AxisExtents extents = member.signature.plan<AxisExtents>();
  const std::span<const int64_t> indices = member.read_indices();
  check_indices(indices, extents.length, member.signature.indices->wraps);
  scatter_by_sums(batch, extents, indices, picked,
                  [&](size_t entry) { return Destination{whole + entry * extents.inner}; });
}

// A table's rows lie along `row_axis`. DyNet's come after a batch axis.
class Take : public Primitive {
 public:
  enum Attribute { axis, wrap_negative };

  Take(std::string name, std::optional<int64_t> row_axis)
      : Primitive(std::move(name), {"axis", "wrap_negative"}), row_axis_(row_axis) {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }
  bool reads_rows(std::span<const int64_t> attributes) const override {
    return attributes[axis] == row_axis_;
  }
  bool reads_narrow(size_t slot, std::span<const int64_t> attributes,
                    std::span<const Type* const>) const override {
    return slot == 0 && attributes[axis] == 0 && reads_rows(attributes);
  }

  Type infer(Signature& signature) const override {
    expect_integer_indices(signature);
    const Shape& shape = signature.shape(0);
    const size_t at = shape.axis(signature.attributes[axis]);
    const AxisExtents extents = extents_around(shape, at);
    signature.set_plan(extents);
    signature.indices = {extents.length, signature.attributes[wrap_negative] != 0};
    if (extents.outer == 1 && signature.size(1) == 1) signature.view = {0, extents.inner};
    signature.work = 8 * (1 + extents.outer * signature.size(1) * extents.inner);
    // A batch locks the table that it reads, so it reads only one.
    if (reads_rows(signature.attributes)) signature.batch_key = SharedId(signature.shared(0) + 1);
    return {shape.first(at) + signature.shape(1) + shape.from(at + 1),
            signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    const size_t width = batch[0].signature.plan<AxisExtents>().inner;
    const WeightSnapshot::Rows table =
        batch[0].has_table() ? batch[0].table(width) : WeightSnapshot::Rows{};
    Gather& command = new_command<Gather>();
    command.dtype = batch[0].signature.result->dtype;
    for (const Member member : batch) {
      add_item(command, member, table.array ? table.array->data() : member.input(0),
               member.output());
    }
    batch.device().submit(command);
    if (table.old) put_back_old_rows(batch, *table.old);
    if (!table.array || table.scale() == 1) return;
    for (const Member member : batch) {
      multiply(batch.device(), member.output(), member.output(), member.signature.result->size,
               table.scale());
    }
  }

  void backward(Batch& batch) const override {
    if (batch[0].has_table()) return backward_into_table(batch);
    Gather& command = new_command<Gather>();
    command.scatter = true;
    for (const Member member : batch) {
      scatter(batch, command, member, member.accumulator(0), member.gradient());
    }
    batch.device().submit(command);
  }

 private:
  // Calls visit(a row's number in the table, its offset in the result, its width), on the host.
  static void for_each_row(const Member& member, auto visit) {
    const auto [outer, length, width] = member.signature.plan<AxisExtents>();
    const std::span<const int64_t> indices = member.read_indices();
    for (size_t group = 0, offset = 0; group < outer; ++group) {
      for (int64_t index : indices) {
        visit(int64_t((group + (index < 0)) * length + index), offset, width);
        offset += width;
      }
    }
  }

  static void put_back_old_rows(Batch& batch, const OldRows& old) {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      for_each_row(member, [&](int64_t row, size_t offset, size_t width) {
        if (const float* values = old.find(row))
          copy.add_run(values, member.output() + offset, width);
      });
    }
    if (!copy.blocks.empty()) batch.device().submit(copy);
  }

  // Only the rows that were read get a gradient.
  static void backward_into_table(Batch& batch) {
    Copy& copy = new_command<Copy>();
    for (const Member member : batch) {
      // If most rows are read several times, sums find each row's gradient only once.
      const size_t count = member.signature.size(1);
      if (count > 256 + 2 * member.signature.indices->length || repeats_an_index_often(member)) {
        batch.device().submit(copy);  // It may overwrite rows that the sums add to.
        copy.clear();
        const AxisExtents extents = member.signature.plan<AxisExtents>();
        scatter_by_sums(batch, extents, member.read_indices(), member.gradient(), [&](size_t row) {
          return member.row_destination(int64_t(row), extents.inner);
        });
        continue;
      }
      for_each_row(member, [&](int64_t row, size_t offset, size_t width) {
        copy.add_run(member.gradient() + offset, member.row_destination(row, width), width);
      });
    }
    batch.device().submit(copy);
  }

  std::optional<int64_t> row_axis_;
};

// DyNet's pick, which never leaves a batch axis alone: one number is a vector of length 1.
class ColumnPick final : public Take {
 public:
  ColumnPick() : Take("column_pick", std::nullopt) {}

  Type infer(Signature& signature) const override {
    const Type taken = Take::infer(signature);
    return {taken.shape.rank() == 1 ? taken.shape + Shape{1} : taken.shape, taken.dtype};
  }
};

// From each line along an axis, the elements that the same line of the indices names. With
// `distinct`, the caller knows that no line names one twice.
class TakeAlongAxis final : public Primitive {
 public:
  enum Attribute { axis, distinct };

  TakeAlongAxis() : Primitive("take_along_axis", {"axis", "distinct"}) {}

  DType operand_dtype(size_t, DType given, DType) const override { return given; }

  Type infer(Signature& signature) const override {
    expect_integer_indices(signature);
    const Shape &shape = signature.shape(0), &indices = signature.shape(1);
    const size_t at = shape.axis(signature.attributes[axis]);
    if (indices.rank() != shape.rank() || indices.first(at) != shape.first(at) ||
        indices.from(at + 1) != shape.from(at + 1)) {
      fail(Fault::value, "expected indices that match shape ", shape, " except along axis ", at,
           ", got ", indices);
    }
    signature.set_plan(extents_around(shape, at));
    signature.indices = {size_t(shape[at]), true};
    signature.work = 8 * signature.size(1);
    return {indices, signature.operands[0]->dtype};
  }

  void forward(Batch& batch) const override {
    Gather& command = new_command<Gather>();
    command.dtype = batch[0].signature.result->dtype;
    for (const Member member : batch) add(command, member, member.input(0), member.output());
    batch.device().submit(command);
  }

  void backward(Batch& batch) const override {
    Gather& command = new_command<Gather>();
    command.scatter = true;
    for (const Member member : batch) {
      float* whole = member.accumulator(0);
      if (!member.signature.attributes[distinct] &&
          repeats_an_index_often(member, extents_of_indices(member.signature))) {
        add_up(batch, member, whole);
      } else {
        add(command, member, whole, member.gradient());
      }
    }
    batch.device().submit(command);
  }

 private:
  static AxisExtents extents_of_indices(const Signature& signature) {
    return extents_around(signature.shape(1), signature.shape(1).axis(signature.attributes[axis]));
  }

  static void add(Gather& command, const Member& member, const void* whole, const void* picked) {
    add_item(command, member, whole, picked);
    command.items.back().count = extents_of_indices(member.signature).length;
    command.items.back().by_element = true;
  }

  static void add_up(const Batch& batch, const Member& member, float* whole) {
    const auto [outer, length, inner] = member.signature.plan<AxisExtents>();
    const size_t per_group = member.signature.size(1) / outer;
    std::vector<int64_t> places;
    for (int64_t index : member.read_indices()) {
      const size_t group = places.size() / per_group, column = places.size() % inner;
      places.push_back(int64_t(((group + (index < 0)) * length + index) * inner + column));
    }
    scatter_by_sums(batch, {1, member.signature.size(0), 1}, places, member.gradient(),
                    [&](size_t place) { return Destination{whole + place}; });
  }
};

// Takes rows, and for each the number of the segment that it belongs to. Its plan is the extents
// of the result, which has a row for each segment.
class BySegment : public Primitive {
 public:
  explicit BySegment(std::string name) : Primitive(std::move(name), {"count"}) {}

  DType operand_dtype(size_t slot, DType given, DType) const override {
    return slot == 0 ? std::max(given, DType::int64) : given;
  }

  Type infer(Signature& signature) const override {
    expect_integer_indices(signature);
    const Shape &rows = signature.shape(0), &ids = signature.shape(1);
    if (rows.rank() == 0 || ids != rows.first(1)) {
      fail(Fault::value, "expected an id for each row of shape ", rows, ", got ids of shape ", ids);
    }
    const Type result(Shape{signature.attributes[0]} + rows.from(1), signature.operands[0]->dtype);
    signature.set_plan(extents_around(result.shape, 0));
    signature.indices = {size_t(result.shape[0]), false};
    return result;
  }
};

class SegmentSum final : public BySegment {
 public:
  SegmentSum() : BySegment("segment_sum") {}

  void forward(Batch& batch) const override {
    Gather& command = new_command<Gather>();
    command.scatter = true, command.dtype = batch[0].signature.result->dtype;
    for (const Member member : batch) {
      batch.device().zero(member.output(), member.signature.bytes);
      scatter(batch, command, member, member.output(), member.input(0));
    }
    batch.device().submit(command);
  }

  void backward(Batch& batch) const override {
    Gather& command = new_command<Gather>();
    Copy& additions = new_command<Copy>();
    for (const Member member : batch) {
      const size_t size = member.signature.size(0);
      const Destination to = member.destination(0);
      float* picked = to.overwrite ? to.data : batch.temporary(size);
      add_item(command, member, member.gradient(), picked);
      if (!to.overwrite) additions.add_run(picked, to, size);
    }
    batch.device().submit(command);
    if (!additions.blocks.empty()) batch.device().submit(additions);
  }
};

// The row that holds each segment's largest element, or the number of rows if it has none.
class SegmentArgmax final : public BySegment {
 public:
  SegmentArgmax() : BySegment("segment_argmax") {}

  Type infer(Signature& signature) const override {
    return {BySegment::infer(signature).shape, DType::int64};
  }

  void forward(Batch& batch) const override {
    Reduce& command = new_command<Reduce>();
    command.kind = Reduce::Kind::argmax, command.dtype = batch[0].signature.operands[0]->dtype;
    for (const Member member : batch) {
      const AxisExtents result = member.signature.plan<AxisExtents>();
      command.items.push_back({.x = member.input<std::byte>(0),
                               .result = member.output<std::byte>(),
                               .extents = {1, member.signature.size(1), result.inner},
                               .segments = member.input<int64_t>(1),
                               .segment_count = result.length});
    }
    batch.device().submit(command);
  }
};

}  // namespace

Primitives indexing_primitives() {
  return {std::make_shared<Take>("take", 0), std::make_shared<Take>("column_lookup", 1),
          std::make_shared<ColumnPick>(),    std::make_shared<TakeAlongAxis>(),
          std::make_shared<SegmentSum>(),    std::make_shared<SegmentArgmax>()};
}

}  // namespace plait
