#include "lib/step/trace/recorded_means.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace optbench::subject {
namespace {

using reference::TensorMeans;
using Totals = std::vector<std::pair<double, double>>;

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

bool needs_means(const TensorRecord& tensor) {
  return !tensor.frozen && tensor.storage.rule().reach == Reach::tensor;
}

bool is_shard(const Extent& extent) {
  return extent.shard_length() != element_count(extent.shape());
}

double squares_of_gradient(const TraceFile& file, size_t index) {
  if (const std::optional<double> sum = file.saved[index].clipped_sumsq) return *sum;
  if (!file.extent(index).holds_whole_shard()) return kUnknown;
  std::vector<float> values(static_cast<size_t>(file.extent(index).saved()));
  file.read(index, {}, 0, values);
  double sum = 0;
  for (const double value : values) sum += value * value;
  return sum;
}

std::vector<double> quotients(const Totals& totals) {
  std::vector<double> means;
  means.reserve(totals.size());
  for (const auto& [sum, count] : totals) means.push_back(count > 0 ? sum / count : 0);
  return means;
}

// The recorder takes Adafactor's direction from the moments as they were stored.
double storage_slack(const TensorRecord& tensor) {
  double slack = 0;
  for (const SlotSpec& moment : tensor.storage.rule().slots) {
    if (moment.span == SlotSpec::Span::weight || !tensor.storage.has(moment.slot)) continue;
    const SlotFormat& format = tensor.storage.format(moment.slot);
    if (format.lossless() || (format.dtype == tensor.arithmetic.math && !format.scaled)) continue;
    slack += format.dtype == DType::bf16 ? 0x1p-6 : 1;
  }
  return slack;
}

// Calls visit(logical index of its first element, value) for each row or column of a shard.
template <class Visit>
bool visit_lines(const Extent& extent, SlotSpec::Span span, const std::vector<float>& values,
                 Visit visit) {
  const std::vector<int64_t> starts = extent.line_starts(span == SlotSpec::Span::rows);
  if (values.size() != starts.size()) return false;
  for (size_t line = 0; line < starts.size(); ++line) visit(starts[line], double{values[line]});
  return true;
}

bool add_factors(RecordedMeans::Sums& sums, const TraceFile& file, size_t index) {
  using Span = SlotSpec::Span;
  const Extent& extent = file.extent(index);
  const TraceTensor& saved = file.saved[index];
  if (saved.row_norms == nullptr || saved.column_norms == nullptr) return false;
  const reference::Stack whole(extent.shape());
  const reference::Stack own(extent.shard());
  sums.rows.resize(static_cast<size_t>(whole.count * whole.rows));
  sums.columns.resize(static_cast<size_t>(whole.count * whole.columns));
  for (Totals* totals : {&sums.old_rows, &sums.new_rows, &sums.new_columns})
    totals->resize(static_cast<size_t>(whole.count));
  sums.cuts_rows = sums.cuts_rows || own.rows != whole.rows;
  const auto add = [](Totals& totals, int64_t at, double sum, int64_t count) {
    totals[static_cast<size_t>(at)].first += sum;
    totals[static_cast<size_t>(at)].second += static_cast<double>(count);
  };
  const auto add_moment = [&](Totals& totals, Span span, TraceArray array, int64_t length) {
    return visit_lines(extent, span, file.read_lines(index, array), [&](int64_t at, double value) {
      add(totals, whole.matrix_of(at), value * static_cast<double>(length), length);
    });
  };
  return visit_lines(extent, Span::rows, file.read_all(*saved.row_norms),
                     [&](int64_t at, double norm) {
                       add(sums.rows, whole.row_of(at), norm * norm, own.columns);
                     }) &&
         visit_lines(extent, Span::columns, file.read_all(*saved.column_norms),
                     [&](int64_t at, double norm) {
                       add(sums.columns, whole.column_of(at), norm * norm, own.rows);
                     }) &&
         add_moment(sums.old_rows, Span::rows, TraceArray::before(Slot::row_var), own.columns) &&
         add_moment(sums.new_rows, Span::rows, TraceArray::after(Slot::row_var), own.columns) &&
         add_moment(sums.new_columns, Span::columns, TraceArray::after(Slot::col_var), own.rows);
}

}  // namespace

void RecordedMeans::Sums::add(const TraceFile& file, size_t index) {
  const Extent& extent = file.extent(index);
  if (origins.empty()) shape = extent.shape();
  // Replicas hold the same shard, and a check of its own compares them.
  if (extent.shape() != shape || extent.shard_length().value_or(0) == 0 ||
      std::ranges::count(origins, extent.origin()) > 0)
    return;
  origins.push_back(extent.origin());
  elements += extent.shard_length().value_or(0);
  gradient += squares_of_gradient(file, index);
  slack = std::max(slack, storage_slack(file.tensors[index]));
  has_factors = has_factors && add_factors(*this, file, index);
  // The recorder's directions follow the file's variants, and not those of the command.
  const std::optional<ShardSums>& own = file.saved[index].whole.sums;
  has_scalars = has_scalars && own && file.declared_variants == file.header.variants.declared();
  if (!own) return;
  scalars = {scalars.weights + own->weights, scalars.directions + own->directions,
             scalars.products + own->products, scalars.magnitudes + own->magnitudes, own->clip};
}

TensorMeans RecordedMeans::Sums::means() const {
  const double count = has_scalars ? static_cast<double>(elements) : kUnknown;
  TensorMeans means;
  means.elements = elements;
  means.weights = scalars.weights / count;
  means.directions = scalars.directions / count;
  means.products = scalars.products / count;
  means.magnitudes = scalars.magnitudes / count;
  means.squares = gradient / count;
  means.clip = has_scalars ? scalars.clip : kUnknown;
  means.slack = slack;
  if (!has_factors || rows.empty()) return means;
  means.rows = quotients(rows);
  means.columns = quotients(columns);
  means.old_rows = quotients(old_rows);
  Totals matrices(old_rows.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    auto& [sum, covered] = matrices[row / (rows.size() / matrices.size())];
    sum += rows[row].first;
    covered += rows[row].second;
  }
  means.matrices = quotients(matrices);
  const std::vector<double> of_rows = quotients(new_rows);
  const std::vector<double> of_columns = quotients(new_columns);
  for (size_t matrix = 0; cuts_rows && matrix < of_rows.size(); ++matrix) {
    const auto [least, most] = std::minmax(of_rows[matrix], of_columns[matrix]);
    if (most > 0) means.slack = std::max(means.slack, slack + 1 - std::sqrt(least / most));
  }
  return means;
}

void RecordedMeans::add(const TraceFile& file) {
  for (size_t index = 0; index < file.tensors.size(); ++index) {
    if (needs_means(file.tensors[index]) && is_shard(file.extent(index)))
      sharded_[file.tensors[index].name].add(file, index);
  }
}

std::vector<TensorRecord> RecordedMeans::completed(const TraceFile& file) const {
  std::vector<TensorRecord> tensors = file.tensors;
  double squares = 0;
  for (size_t index = 0; index < tensors.size(); ++index) {
    TensorRecord& tensor = tensors[index];
    if (!needs_means(tensor)) continue;
    Sums own;
    own.add(file, index);
    const bool is_part = is_shard(*tensor.extent);
    const Sums& all = is_part ? sharded_.at(tensor.name) : own;
    const bool is_complete =
        all.shape == tensor.extent->shape() && all.elements == element_count(all.shape);
    squares += is_complete ? all.gradient : kUnknown;
    // A tensor that the file holds whole is measured from its values.
    if (!is_complete || (!is_part && tensor.extent->holds_whole_shard())) continue;
    auto means = std::make_shared<TensorMeans>(all.means());
    means->logical = [extent = tensor.extent](int64_t saved) { return extent->logical(saved); };
    if (is_part) means->of_shard = std::make_shared<TensorMeans>(own.means());
    tensor.means = means;
  }
  for (TensorRecord& tensor : tensors) tensor.gradient_norm = std::sqrt(squares);
  return tensors;
}

}  // namespace optbench::subject
