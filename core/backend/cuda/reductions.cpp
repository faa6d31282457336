// Commands that work along an axis: Reduce, Scan, Sort, Normalize and SumSquares.
#include "backend/cuda/additions.h"

namespace plait::cuda {
namespace {

static_assert(ReduceItem::max == int(Reduce::Kind::max) &&
              ReduceItem::min == int(Reduce::Kind::min) &&
              ReduceItem::argmax == int(Reduce::Kind::argmax) &&
              ReduceItem::argmin == int(Reduce::Kind::argmin) &&
              ReduceItem::norm == int(Reduce::Kind::norm));
static_assert(RowItem::log_softmax == int(Normalize::Kind::log_softmax) &&
              RowItem::logsumexp == int(Normalize::Kind::logsumexp) &&
              RowItem::cross_entropy == int(Normalize::Kind::cross_entropy) &&
              RowItem::layer_norm == int(Normalize::Kind::layer_norm) &&
              RowItem::rms_norm == int(Normalize::Kind::rms_norm) &&
              RowItem::hinge == int(Normalize::Kind::hinge) &&
              RowItem::saved_per_row == Normalize::saved_per_row &&
              RowItem::rows_per_gain_term == Normalize::rows_per_gain_term);

Write write_of(const void* array, AxisExtents extents, DType dtype, bool adds) {
  const auto [outer, length, inner] = extents;
  return {array, outer * length * inner * item_size(dtype), adds, {u32(outer), u32(inner)}};
}

void sum_floats(const Reduce& command, CudaDevice::Turn& turn) {
  Additions additions(turn, command.items.size());
  for (const Reduce::Item& item : command.items) {
    const auto [outer, length, inner] = narrowed(item.extents);
    // Only a destination of one row can share a long sum among blocks.
    const bool is_column = inner == 1;
    additions.add_destination(item.result, is_column ? 1 : outer, is_column ? outer : inner,
                              {inner, 1}, false);
    additions.add_addend({item.x, i64(length) * inner, is_column ? length : 1, inner, length});
  }
  additions.submit();
}

}  // namespace

void CudaDevice::submit(const Reduce& command) {
  Turn turn(*this);
  if (command.kind == Reduce::Kind::sum && command.dtype == DType::float32)
    return sum_floats(command, turn);
  Launches<ReduceItem> launches;
  for (const Reduce::Item& item : command.items) {
    const size_t lines = item.extents.outer * item.extents.inner;
    const u32 lanes = item.segments ? 1 : lanes_for(lines, item.extents.length);
    launches.add(
        {item.x, item.result, item.gradient, item.segments, u32(item.segment_count.value_or(0)),
         narrowed(item.extents), lanes, ReduceItem::Kind(command.kind), stored_as(command.dtype)},
        blocks_for(lines * lanes, threads),
        write_of(item.result, item.extents, DType::float32, item.gradient));
  }
  launches.submit(turn.stream, context_.kernels.reduce);
}

void CudaDevice::submit(const Scan& command) {
  Launches<ScanItem> launches;
  for (const Scan::Item& item : command.items) {
    const size_t lines = item.extents.outer * item.extents.inner;
    const u32 lanes = lanes_for(lines, item.extents.length);
    launches.add({item.x, item.result, narrowed(item.extents), lanes, stored_as(command.dtype),
                  item.add, command.reverse},
                 blocks_for(lines * lanes, threads),
                 write_of(item.result, item.extents, command.dtype, item.add));
  }
  launches.submit(Turn(*this).stream, context_.kernels.scan);
}

// A merge sort, with a launch for each pass. Two buffers take turns to hold an item's positions.
void CudaDevice::submit(const Sort& command) {
  Turn turn(*this);
  std::vector<Launches<SortItem>> passes;
  for (const Sort::Item& item : command.items) {
    const size_t length = item.extents.length,
                 size = item.extents.outer * length * item.extents.inner;
    u32* buffers = length > SortItem::first_run ? turn.scratch<u32>(2 * size) : nullptr;
    SortItem pass{item.x,
                  nullptr,
                  nullptr,
                  item.positions,
                  narrowed(item.extents),
                  SortItem::first_run,
                  u32(item.count),
                  stored_as(command.dtype),
                  item.descending};
    for (size_t number = 0, sorted = SortItem::first_run; number == 0 || pass.to;
         ++number, sorted *= 2) {
      pass.from = pass.to;
      pass.to = sorted < length ? buffers + number % 2 * size : nullptr;
      if (number > 0) pass.run = u32(sorted / 2);
      passes.resize(std::max(passes.size(), number + 1));
      passes[number].add(pass, blocks_for(size, block_span));
    }
  }
  for (const auto& pass : passes) pass.submit(turn.stream, context_.kernels.sort);
}

void CudaDevice::submit(const Normalize& command) {
  Launches<RowItem> launches(command.items.size());
  for (const Normalize::Item& item : command.items) {
    // An item that has no `dx` must not pass for one that writes where another does.
    const void* written = item.dx.data ? item.dx.data : item.gain_terms;
    launches.add({item.x, item.margin, item.gain, item.bias, item.dy, item.y, item.saved,
                  item.dx.data, item.gain_terms, item.extra, u32(item.rows), u32(item.width),
                  RowItem::Kind(command.kind), item.extra_repeated, item.dx.overwrite},
                 item.rows,
                 write_of(written, {item.dx.data ? item.rows : 1, item.width, 1}, DType::float32,
                          item.dx.data && !item.dx.overwrite));
  }
  launches.submit(Turn(*this).stream, command.backward ? context_.kernels.normalize_backward
                                                       : context_.kernels.normalize);
}

void CudaDevice::measure(const SumSquares& command) {
  Turn turn(*this);
  std::vector<SquaresItem> parts;
  std::vector<double*> owners;
  for (const auto [data, count, total] : command.items) {
    *total = 0;
    for (size_t at = 0; at < count; at += SquaresItem::most_elements) {
      parts.push_back(
          {data + at, nullptr, u32(std::min<size_t>(count - at, SquaresItem::most_elements))});
      owners.push_back(total);
    }
  }
  double* totals = turn.scratch<double>(parts.size());
  for (size_t at = 0; at < parts.size(); ++at) parts[at].total = totals + at;
  turn.stream.launch(context_.kernels.sum_squares, parts.size(),
                     Work<SquaresItem>{turn.stream.stage(parts)});
  const auto* found =
      reinterpret_cast<const double*>(turn.stream.read(totals, parts.size() * sizeof(double)));
  for (size_t at = 0; at < parts.size(); ++at) *owners[at] += found[at];
}

}  // namespace plait::cuda
