#include "values/gradient_sum.h"

#include "base/error.h"

namespace plait {
namespace {

// One row's gradient in one term.
struct RowTerm {
  int64_t row;
  const float* values;
};

// Lists the rows of the terms that have rows, and gives the number of elements in a row.
size_t list_rows(std::span<const GradientTerm> terms, std::vector<RowTerm>& listed) {
  size_t width = 0;
  for (const GradientTerm& term : terms) {
    if (!term.rows || term.values->type.size == 0) continue;
    const size_t count = term.rows->type.size;
    if (count == 0 || (width > 0 && term.values->type.size != count * width)) {
      fail(Fault::value, "expected gradients whose rows have one width");
    }
    width = term.values->type.size / count;
    for (size_t at = 0; at < count; ++at) {
      listed.push_back({term.rows->data<int64_t>()[at], term.values->data() + at * width});
    }
  }
  return width;
}

GradientTerm whole_sum(std::span<const GradientTerm> terms, const Array& like,
                       std::span<const RowTerm> rows, size_t width) {
  const auto total = std::make_shared<Array>(like.type, like.device);
  Sum& sum = new_command<Sum>();
  for (const GradientTerm& term : terms) {
    if (term.rows) continue;
    if (term.values->type != like.type) fail(Fault::value, "expected gradients of one shape");
    sum.terms.push_back(term.values->data());
  }
  sum.items.push_back({{total->data(), true}, like.type.size, sum.terms.size()});
  Copy& additions = new_command<Copy>();
  for (const auto [row, values] : rows) {
    check_indices({&row, 1}, like.type.size / width, false);
    additions.add_run(values, total->data() + row * width, width, true);
  }
  like.device.submit(sum);
  if (!rows.empty()) like.device.submit(additions);
  return {nullptr, total, total->sum_squares()};
}

GradientTerm sum_by_row(std::vector<RowTerm>& rows, size_t width, Device& device) {
  std::ranges::stable_sort(rows, {}, &RowTerm::row);
  std::vector<int64_t> distinct;
  Sum& sum = new_command<Sum>();
  for (const auto [row, values] : rows) {
    if (distinct.empty() || distinct.back() != row) {
      distinct.push_back(row);
      sum.items.push_back({{}, width, 0});
    }
    ++sum.items.back().count;
    sum.terms.push_back(values);
  }
  const auto count = int64_t(distinct.size());
  const auto total = std::make_shared<Array>(Type({count, int64_t(width)}), device);
  for (int64_t at = 0; at < count; ++at) sum.items[at].total = {total->data() + at * width, true};
  device.submit(sum);
  return {Array::from_host({{count}, DType::int64}, distinct.data()), total, total->sum_squares()};
}

}  // namespace

GradientTerm add_terms(std::span<const GradientTerm> given) {
  std::vector<GradientTerm> terms(given.begin(), given.end());
  for (GradientTerm& term : terms) {
    term.rows = on_device(std::move(term.rows), host());
    term.values = on_device(std::move(term.values), given[0].values->device);
  }
  std::vector<RowTerm> rows;
  const size_t width = list_rows(terms, rows);
  const auto whole = std::ranges::find(terms, nullptr, &GradientTerm::rows);
  if (whole != terms.end()) return whole_sum(terms, *whole->values, rows, width);
  return rows.empty() ? terms[0] : sum_by_row(rows, width, terms[0].values->device);
}

void GradientSum::add(GradientTerm term) {
  constexpr size_t bytes_of_a_term = 1 << 10, bytes_worth_adding = 64 << 10;
  terms_.push_back(std::move(term));
  size_t first = terms_.size() - 1, waiting = 0;
  for (size_t at = first; at > 0; --at) {
    waiting += bytes_of_a_term + terms_[at].values->type.bytes();
    if (waiting >= std::max(terms_[at - 1].values->type.bytes(), bytes_worth_adding))
      first = at - 1;
  }
  add_up_from(first);
}

void GradientSum::add(const GradientSum& other, double factor) {
  if (empty() && factor == 1) return void(terms_ = other.terms_);
  for (GradientTerm term : other.terms_) {
    if (factor != 1) {
      term.values = term.values->times(factor);
      term.sum_squares = term.values->sum_squares();
    }
    add(std::move(term));
  }
}

const GradientTerm& GradientSum::total() { return add_up_from(0), terms_[0]; }

size_t GradientSum::bytes() const {
  size_t total = 0;
  for (const GradientTerm& term : terms_) total += term.values->type.bytes();
  return total;
}

void GradientSum::add_up_from(size_t first) {
  if (first + 1 == terms_.size()) return;
  terms_[first] = add_terms(std::span(terms_).subspan(first));
  terms_.resize(first + 1);
}

}  // namespace plait
