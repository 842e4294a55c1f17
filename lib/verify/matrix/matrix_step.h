// One update of one whole tensor, under a rule that transforms its matrices.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "lib/step/trace/trace.h"
#include "lib/verify/check.h"

namespace optbench::verify {

struct MatrixStep {
  int64_t iteration = 0;
  int rank = 0;  // the first that holds a part of it
  subject::TensorRecord tensor;
  reference::Update update;
  // Each of these is the whole logical tensor, flattened.
  std::vector<float> grad = {};
  std::vector<float> old_momentum = {};
  std::vector<float> new_momentum = {};
  std::vector<float> old_weights = {};
  std::vector<float> new_weights = {};
};

// The slice must be all of its tensor.
MatrixStep matrix_step_of(const StepHeader& header, const StepSlice& slice);

// The files of one recorded step, from which a tensor's shards are put together.
class RankFiles {
 public:
  RankFiles(const subject::Trace& trace, int64_t iteration);

  // Each tensor with matrices that the step updates and that the files hold all of, with no values.
  std::vector<MatrixStep> whole_tensors() const;
  void read_values(MatrixStep& step) const;

 private:
  struct Shard {
    const subject::TraceFile* file;
    size_t index;
  };

  std::vector<std::shared_ptr<const subject::TraceFile>> files_;
  std::map<std::string, std::vector<Shard>> shards_;  // by name; of replicas, only the first
};

}  // namespace optbench::verify
