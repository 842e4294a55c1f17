// The record of one optimizer step, which is all that a check sees. A source hands it out in
// slices, so that no step of a large model is ever held whole.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lib/comm/host_values.h"
#include "lib/core/hyperparameters.h"
#include "lib/core/precision.h"
#include "lib/core/shape.h"
#include "lib/core/tensor_shard.h"
#include "lib/reference/stored_state.h"
#include "lib/step/arithmetic.h"
#include "lib/step/extent.h"
#include "lib/step/variants.h"

namespace optbench::subject {

using reference::StateView;

struct TensorRecord {
  std::string name;
  Shape shape;
  Storage storage;
  size_t group = 0;
  bool frozen = false;  // it has a parameter, but no gradient or state
  int64_t length = 0;   // RunLayout sets `length` and `offset`
  int64_t offset = 0;   // of its first element, with all tensors laid end to end
  // Where ranks share the work: the part of the tensor that this one's slices cover.
  std::optional<Piece> piece = std::nullopt;

  Arithmetic arithmetic = {};
  // In a trace: the part of the logical tensor that was saved. `shape` is that part's shape.
  std::shared_ptr<const Extent> extent = nullptr;
  Shape strides = {};  // of the parameter in the subject's memory, if they are known
  // Of the logical tensor, where its shape alone does not give its matrices.
  std::optional<MatrixLayout> matrices = std::nullopt;
  // In a trace, for a rule that reaches over the tensor: its means, if the file has only a part of
  // it; and the norm of all the optimizer's gradients, before the step's grad_scale.
  std::shared_ptr<const reference::TensorMeans> means = nullptr;
  std::optional<double> gradient_norm = std::nullopt;
  int64_t longest_tensor = 0;  // RunLayout sets it, from the logical shapes of all its tensors

  // Tells an update whose rule reaches beyond the element the tensor's shape and matrices.
  reference::Update with_shape(reference::Update update) const;
  const Shape& logical_shape() const { return extent ? extent->shape() : shape; }
  ElementMap elements() const { return piece ? piece->elements : ElementMap{}; }
  int64_t logical(int64_t index) const {
    return extent ? extent->logical(index) : elements().logical(index);
  }
};

inline constexpr int64_t kLongSlice = 16384;

// A stretch of one tensor. `begin` is a multiple of every block size, so no block is cut. A rule
// that reaches beyond the element needs all of a tensor at once, so there a slice is never a part.
struct SliceRange {
  size_t tensor = 0;
  int64_t begin = 0;
  size_t length = 0;
};

// What an optimizer under test undertakes to do. The checks hold it to these and to no more.
struct Promises {
  // Its state equals the reference's bit for bit, and so is the same on every machine.
  bool reference_bits = false;
  // It clips by a gradient norm that it sums in its own order, and it reports that norm. Its update
  // is then judged with the reported norm, and `grad_norm` bounds that norm at every step.
  bool own_norm = false;
  // It stores its state in the formats that the case asks for, and does not choose others.
  bool asked_formats = false;
};

// What a live run keeps a copy of on the host, from the least to the most. The rest it computes
// again, so this changes its time and memory, and no result. A run with no copies is *streamed*:
// for each slice and step, the reference takes all earlier steps again.
enum class Copies : uint8_t { none, state, state_and_gradients };

// What all steps of a live run share; in a trace, each has its own. The slices depend on the
// tensors alone, so a sum that is taken slice by slice does not depend on the number of threads.
struct RunLayout {
  RunLayout(std::vector<TensorRecord> records, int64_t iteration_count, int thread_count,
            int64_t slice_length = 0);

  // Whether the storage of any tensor that is not frozen meets the predicate.
  template <class Predicate>
  bool any_storage(Predicate holds) const {
    return std::any_of(tensors.begin(), tensors.end(), [&](const TensorRecord& tensor) {
      return !tensor.frozen && holds(tensor.storage);
    });
  }

  bool is_streamed() const { return copies == Copies::none; }

  // Every rank's value, in rank order. Where there are peers, all of them must call this.
  template <class T>
  std::vector<T> from_each_rank(std::string_view what, const T& own) const {
    return peers == nullptr ? std::vector<T>{own} : comm::gather_values(*peers, what, own);
  }

  std::vector<TensorRecord> tensors;
  std::vector<SliceRange> slices;
  int64_t elements = 0;
  int64_t iterations = 0;
  size_t threads = 1;
  uint64_t seed = 0;
  bool is_recorded = false;
  Promises promises;                // a recorded optimizer has made none
  bool loss_scale_is_exact = true;  // a power of two, so scaling a gradient does not round it
  int microbatches = 1;
  Copies copies = Copies::state;

  // The ranks that share the work, if any do. Each has the same tensors and steps, with its own
  // pieces.
  comm::Communicator* peers = nullptr;
  // Set if the ranks do not sum gradients in the fixed tree: the most roundings that one term
  // meets.
  std::optional<int> summation_depth;
};

// What the subject says of a step.
struct StepReport {
  bool skipped = false;
  std::optional<float> grad_norm;
  std::optional<int64_t> num_zeros = std::nullopt;
  std::optional<double> loss = std::nullopt;
  std::optional<double> loss_scale = std::nullopt;  // that it asked the gradients to carry
};

// Whether a norm that was summed in fp32 may honestly be `reported`, since its squares overflow.
inline bool overflows_in_fp32(double sum_of_squares, std::optional<float> reported) {
  return reported && std::isinf(*reported) && std::isfinite(sum_of_squares) &&
         sum_of_squares > traits(DType::fp32).max / 2;
}

// Exact norms, known only where the harness made the gradients.
struct TrueNorms {
  float stored = 0;      // of the gradients in their dtype, with the loss scale divided out
  float unnarrowed = 0;  // of the fp32 gradients that they were scaled and rounded from
  int64_t zeros = 0;     // among the stored gradients
};

// The losses of the baseline runs of a trained workload, on the same batch as the subject's.
struct OtherLosses {
  double unquantised = 0;            // all in FP32, on gradients of its own
  std::optional<double> fp32_state;  // with the same parameters and recipe; first iteration only
};

// What should happen in one step. Only the reports hold what the subject claims.
struct StepHeader {
  int64_t iteration = 0;  // counts attempts, from 1
  int64_t step = 0;       // counts applied steps, from 1
  // The t of each tensor, which counts its own updates; 0 if it has no gradient.
  std::vector<int64_t> steps;
  bool skipped = false;
  bool edited = false;  // the state was changed on purpose since the last step
  std::vector<Hyperparameters> groups;
  Variants variants;
  float grad_scale = 1;
  double max_norm = 0;
  double loss_scale = 1;
  bool dynamic_scale = false;  // if so, steps that overflow are expected
  std::optional<TrueNorms> norms;
  std::optional<OtherLosses> losses;
  int rank = 0;
  StepReport report;                         // over ranks, rank 0's
  std::optional<StepReport> own_report;      // this rank's, if it has an optimizer
  std::optional<StepReport> resumed_report;  // of the copy that was loaded from a checkpoint

  bool updates(size_t tensor) const { return !skipped && steps[tensor] > 0; }

  reference::Update update(const TensorRecord& record, size_t tensor) const;
  // The same for a run beside the subject's, which has its own count and clip factor.
  reference::Update update_at(const TensorRecord& record, int64_t t, float scale) const;
};

// A gradient that the subject summed over ranks, and what it should be.
struct Reduction {
  std::span<const float> reduced;
  std::span<const float> one_rank;
  // With a summation depth: the sums of the leaves and of their magnitudes, both divided.
  std::span<const double> exact;
  std::span<const double> magnitude;
  double divisor = 1;
};

// Values are decoded to fp32, which holds every one of them exactly.
struct StepSlice {
  size_t index = 0;   // into RunLayout::slices
  size_t thread = 0;  // below RunLayout::threads; no two concurrent slices share one
  SliceRange range;
  const TensorRecord* tensor = nullptr;
  std::span<const float> grad;  // empty if the tensor has none
  StateView before;
  StateView after;
  StateView resumed;  // after the step, where the header has a resumed_report
  // Only where the harness made them: the gradient before it was narrowed, and on the first
  // iteration the weights that the subject was given.
  std::span<const float> unnarrowed_grad;
  std::span<const float> initial_weights;
  std::span<const float> initial_model;  // where the parameter was meant to start elsewhere

  Reduction reduction;

  ElementMap elements() const { return tensor->elements().from(range.begin); }
  int64_t flat_begin() const { return tensor->offset + range.begin; }
};

// The slice with its place and its tensor filled in, and with no values yet.
StepSlice slice_at(const RunLayout& layout, size_t index, size_t thread);

using SliceVisitor = std::function<void(const StepSlice&)>;
using StepVisitor = std::function<void(const StepHeader&, const StepSlice&)>;

// How often the settings in a driven optimizer's own groups were those that it had been given.
struct SettingsAudit {
  int64_t compared = 0;
  int64_t wrong = 0;
  std::string reason = {};  // `reason` and `cause` describe the first difference
  std::string cause = {};
};

class StepSource {
 public:
  virtual ~StepSource() = default;

  virtual const RunLayout& layout() const = 0;
  // Null after the last step. The header lives until the next call.
  virtual const StepHeader* next() = 0;
  // Visits each slice of the current step once, from several threads. After the sweep that is
  // marked `last`, the step's `before` values are gone. The sweeps before it are surveys, whose
  // `after` may hold only the slots that set a scale beyond their slice.
  virtual void sweep(const SliceVisitor& visit, bool last) = 0;
  // Call it before the first step. Just before a streamed source visits a slice in a last sweep,
  // it then shows `recall` that slice in each earlier step, in order and with no `after`.
  virtual void recall_with(const StepVisitor& /*recall*/) {}
  // The audit so far. No step holds it, since a wrong setting may be why a step never finished.
  virtual SettingsAudit settings_audit() const { return {}; }
};

// survey, recall and observe are called from several threads. Each slice reaches a run's observers
// in their order, on one thread.
class StepObserver {
 public:
  virtual ~StepObserver() = default;

  // Whether the observer must see a whole step, through survey, before it observes any slice.
  virtual bool wants_survey() const { return false; }
  virtual void begin_step(const StepHeader& /*header*/) {}
  virtual void survey(const StepHeader& /*header*/, const StepSlice& /*slice*/) {}
  virtual void end_survey(const StepHeader& /*header*/) {}
  // In a streamed run, an observer that carries values from step to step makes them again here.
  virtual void recall(const StepHeader& /*earlier*/, const StepSlice& /*slice*/) {}
  virtual void observe(const StepHeader& /*header*/, const StepSlice& /*slice*/) {}
  virtual void end_step(const StepHeader& /*header*/) {}
  virtual void end_run() {}
};

// Shows every step of `source` to every observer.
void replay(StepSource& source, const std::vector<StepObserver*>& observers);

}  // namespace optbench::subject
