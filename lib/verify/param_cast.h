// The cast rule, for the checks that share it. An FP8 parameter's scales span many slices, and may
// depend on earlier steps, so this follows the subject's masters.
#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "lib/core/host/float_buffer.h"
#include "lib/reference/fp8.h"
#include "lib/verify/check.h"

namespace optbench::verify {

// Whether the parameter must equal the cast of its stored master. If not, the parameter is rounded
// from a value that was never stored, or by chance.
inline bool param_is_cast_of_stored(const Storage& storage) {
  return storage.has(Slot::master) && storage.format(Slot::param).rounding == Rounding::nearest &&
         (storage.format(Slot::master).lossless() || storage.has_fp8_param());
}

// A ParamCast must come before the checks that use it among a run's observers.
class ParamCast final : public subject::StepObserver {
 public:
  explicit ParamCast(const RunLayout& layout);

  bool wants_survey() const override { return !matrices_.empty(); }
  void survey(const StepHeader& header, const StepSlice& slice) override;
  void end_survey(const StepHeader& header) override;
  void end_step(const StepHeader& header) override;

  // The parameter for this step's new master, and the FP8 one for the master that the run began
  // with. Each lasts until the next call on the slice's thread.
  std::span<const float> of(const StepSlice& slice, std::span<const float> master);
  std::span<const float> initial(const StepSlice& slice);

 private:
  struct Matrix {
    reference::Fp8Quantiser first;
    reference::Fp8Quantiser current;
  };

  std::span<float> as_bf16(const StepSlice& slice, std::span<const float> master);

  void agree_on_maxima(reference::Fp8Quantiser Matrix::*which);
  static std::span<const float> quantised(const reference::Fp8Quantiser& quantiser,
                                          const StepSlice& slice, std::span<float> values);

  comm::Communicator* peers_;
  std::mutex mutex_;
  std::map<size_t, Matrix> matrices_;  // by tensor
  std::vector<FloatBuffer> buffers_;   // one per thread
};

}  // namespace optbench::verify
