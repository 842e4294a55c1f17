#include "lib/verify/checks/trace/job_checks.h"

#include <fmt/format.h>

#include <cmath>
#include <set>

#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/checks/trace/line_moments.h"
#include "lib/verify/param_cast.h"

namespace optbench::verify {
namespace {

using subject::BlockSums;
using subject::kSummedBlock;
using subject::TraceFile;

// The recorder's own error in a sum of 256 products of doubles, and in forming its terms.
constexpr double kSummationError = 0x1p-44;

// What storing adds to a value, relative to it. Empty where small values lose all their digits.
std::optional<double> relative_storage_error(const Storage& storage, Slot slot) {
  if (!storage.has(slot) || storage.format(slot).lossless()) return 0;
  const SlotFormat& format = storage.format(slot);
  if (format.dtype != DType::bf16) return std::nullopt;
  return unit_roundoff(format.dtype) * (format.rounding == Rounding::stochastic ? 2 : 1);
}

// Gives sums that leave out the step's size the one that the means over all ranks make.
BlockSums with_step_size(BlockSums sums, const TraceFile& file, size_t index,
                         const subject::TensorRecord& tensor) {
  if (!sums.direction || !file.header.updates(index)) return sums;
  const auto [kept, moved] =
      make_step_bound(file.header.update(tensor, index), tensor.arithmetic.math)
          ->factors_of(sums.slot);
  sums.expected = kept * sums.expected + moved * *sums.direction;
  sums.change *= std::fabs(moved);
  return sums;
}

// Empty where the formats leave none. `tensor` is the file's at `index`, with its means.
std::optional<double> bound_on(const BlockSums& sums, const TraceFile& file, size_t index,
                               const subject::TensorRecord& tensor) {
  const Storage& storage = tensor.storage;
  const double size = sums.held + sums.change;
  if (!file.header.updates(index)) return kSummationError * size;
  if (sums.slot == Slot::param && storage.has(Slot::master))
    return param_is_cast_of_stored(storage) ? std::optional(kSummationError * size) : std::nullopt;
  const std::optional<double> stored = relative_storage_error(storage, sums.slot);
  if (!stored || tensor.arithmetic.math == DType::fp16) return std::nullopt;
  const reference::Update update = file.header.update(tensor, index);
  double error = make_step_bound(update, tensor.arithmetic.math)
                     ->of_sum(sums.slot, sums.held, sums.change, kSummedBlock);
  if (sums.slot == storage.weight()) {
    // The recorder's variants are the file's, and not those of the command.
    if (file.declared_variants != file.header.variants.declared()) return std::nullopt;
    // The recorder takes the direction from the stored moments, and the step may have used them
    // before they were narrowed.
    for (const SlotSpec& moment : storage.rule().slots) {
      const std::optional<double> narrowing = relative_storage_error(storage, moment.slot);
      if (!narrowing) return std::nullopt;
      error += moment.beta.empty() ? 0 : *narrowing * sums.change;
    }
  }
  error += sparse_error(update, tensor.arithmetic, sums.slot, size, kSummedBlock);
  return error + (*stored + kSummationError) * (size + error);
}

std::string cause_in_block(const BlockSums& sums, const TraceFile& file, size_t index) {
  const subject::TensorRecord& tensor = file.tensors[index];
  const std::string place = fmt::format(
      "elements {} to {} of {}{}", sums.block * kSummedBlock, (sums.block + 1) * kSummedBlock - 1,
      file.world_size > 1 ? "this rank's part of " : "", tensor.name);
  if (!file.header.updates(index))
    return fmt::format("{} changes in {}, although it is not updated", name_of(sums.slot), place);
  if (sums.slot == Slot::param && tensor.storage.has(Slot::master))
    return fmt::format("some of {} are not their masters' cast", place);
  if (sums.slot == tensor.storage.weight())
    return fmt::format("some of {} do not get the update that their moments give", place);
  return fmt::format("{} does not follow the gradient in some of {}", name_of(sums.slot), place);
}

class BlockCheck final : public JobCheck {
 public:
  using JobCheck::JobCheck;

  void begin_step(const StepHeader& header) override {
    const TraceFile& file = *source_.file();
    for (size_t index = 0; index < file.tensors.size(); ++index) {
      const subject::TensorRecord& tensor = source_.layout().tensors[index];
      if (tensor.extent->holds_whole_shard() || !tensor.storage.has_known_rule()) continue;
      // Sums can show only the momentum of a rule that transforms whole matrices.
      const Storage& storage = tensor.storage;
      const Slot last =
          storage.rule().reach == Reach::matrix ? storage.first_moment() : storage.weight();
      if (const std::optional<Failure> line = wrong_line_moment(file, index, tensor)) blame(*line);
      bool covers_weight = false;
      for (const BlockSums& saved : file.saved[index].whole.worst_blocks) {
        const BlockSums sums = with_step_size(saved, file, index, tensor);
        const std::optional<double> bound = bound_on(sums, file, index, tensor);
        if (!bound || !std::isfinite(*bound)) continue;
        covers_weight = covers_weight || sums.slot == last;
        if (std::fabs(sums.actual - sums.expected) > *bound) blame(sums, *bound, index);
      }
      if (header.updates(index)) (covers_weight ? covered_ : uncovered_).insert(tensor.name);
      has_matrices_ = has_matrices_ || last != storage.weight();
      has_sums_ = has_sums_ || file.launch > 0;
    }
  }

  void conclude(Findings& findings) const override {
    // The sample's own failure says more, since it has each element.
    if (const CheckResult* step = findings.find("step"); step == nullptr || !step->has_failed()) {
      for (const JobFault& fault : found_) faults_.add(fault);
    }
    if (uncovered_.empty() && !covered_.empty())
      findings.checked.emplace_back(has_matrices_
                                        ? "sums outside the sample, for Muon of its momentum alone"
                                        : "sums over every element outside the sample");
    if (uncovered_.empty()) return;
    findings.add({"the update outside the sample",
                  has_sums_ ? fmt::format("no sum has a bound in the formats of {}",
                                          tensors_in_words({uncovered_.begin(), uncovered_.end()}))
                            : "the trace has no sums over blocks"});
  }

 private:
  void blame(const Failure& line) {
    if (!blamed_.insert(line.tensor).second) return;
    found_.push_back(
        {"step", std::nullopt, "a row's or a column's moment is beyond the rounding bound",
         fmt::format("{} does not follow the gradient in the line that begins at element {} of {}",
                     line.state, line.index, line.tensor),
         line});
  }

  void blame(const BlockSums& sums, double bound, size_t index) {
    const TraceFile& file = *source_.file();
    const std::string& name = file.tensors[index].name;
    if (!blamed_.insert(name).second) return;
    found_.push_back({"step",
                      std::nullopt,
                      "a sum over a block outside the sample is beyond the rounding bound",
                      cause_in_block(sums, file, index),
                      {file.header.iteration, file.header.rank, name, sums.block * kSummedBlock,
                       fmt::format("a block's sum of {}", name_of(sums.slot)), sums.expected,
                       sums.actual, bound}});
  }

  std::vector<JobFault> found_;  // the first of each tensor
  std::set<std::string> blamed_;
  std::set<std::string> covered_;
  std::set<std::string> uncovered_;
  bool has_sums_ = false;
  bool has_matrices_ = false;
};

}  // namespace

void add_block_check(CheckSet& set) { set.add_for_job<BlockCheck>(); }

}  // namespace optbench::verify
