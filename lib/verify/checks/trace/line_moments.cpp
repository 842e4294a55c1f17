#include "lib/verify/checks/trace/line_moments.h"

#include "lib/verify/bounds/storage_bound.h"
#include "lib/verify/mismatches.h"

namespace optbench::verify {
namespace {

// A line's new moment follows from its old one and the means, so any gradient and weight will do.
Estimates line_estimates(const StepBound& bound, size_t moment, std::span<const float> old,
                         size_t begin) {
  static constexpr std::array<float, kTileLength> kNothing{};
  TileInputs inputs{std::span(kNothing).first(std::min(kTileLength, old.size() - begin)),
                    kNothing.data(),
                    {},
                    begin};
  inputs.moments.fill(kNothing.data());
  inputs.moments.at(moment) = old.data() + begin;
  TileEstimates tile{};
  bound.estimate(inputs, tile);
  return tile.moments.at(moment);
}

std::optional<Failure> wrong_line(const subject::TraceFile& file, size_t index,
                                  const subject::TensorRecord& tensor, const SlotSpec& moment) {
  using subject::TraceArray;
  const std::vector<float> old = file.read_lines(index, TraceArray::before(moment.slot));
  const std::vector<float> next = file.read_lines(index, TraceArray::after(moment.slot));
  if (next.empty() || old.size() != next.size()) return std::nullopt;
  const std::vector<int64_t> starts =
      tensor.extent->line_starts(moment.span == SlotSpec::Span::rows);
  const auto failure = [&](size_t line, double expected, double bound) {
    return Failure{file.header.iteration,
                   file.header.rank,
                   tensor.name,
                   starts.at(line),
                   std::string(name_of(moment.slot)),
                   expected,
                   next[line],
                   bound};
  };
  if (!file.header.updates(index)) {
    const auto line =
        static_cast<size_t>(std::ranges::mismatch(old, next, &same_bits).in1 - old.begin());
    return line < old.size() ? std::optional(failure(line, old[line], 0)) : std::nullopt;
  }
  if (!tensor.means) return std::nullopt;
  reference::Update update = file.header.update(tensor, index);
  const auto means = std::make_shared<reference::TensorMeans>(*tensor.means);
  means->logical = [&](int64_t line) { return starts.at(static_cast<size_t>(line)); };
  update.means = means;
  const auto bound = make_step_bound(update, tensor.arithmetic.math, tensor.arithmetic.scaling);
  for (size_t begin = 0; begin < old.size(); begin += kTileLength) {
    Estimates lines =
        line_estimates(*bound, tensor.storage.rule().position_of(moment.slot), old, begin);
    const auto stored = std::span(next).subspan(begin, std::min(kTileLength, old.size() - begin));
    widen_for_storage(tensor.storage.format(moment.slot), tensor.arithmetic, moment.slot, stored, 0,
                      lines);
    for (size_t i = 0; i < stored.size(); ++i) {
      if (std::isfinite(lines.bound[i]) &&
          !(std::fabs(stored[i] - lines.value[i]) <= lines.bound[i]))
        return failure(begin + i, lines.value[i], lines.bound[i]);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<Failure> wrong_line_moment(const subject::TraceFile& file, size_t index,
                                         const subject::TensorRecord& tensor) {
  for (const SlotSpec& moment : tensor.storage.rule().slots) {
    if (moment.span == SlotSpec::Span::weight || !tensor.storage.has(moment.slot)) continue;
    if (std::optional<Failure> found = wrong_line(file, index, tensor, moment)) return found;
  }
  return std::nullopt;
}

}  // namespace optbench::verify
