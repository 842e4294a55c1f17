// Adds up the gradient of one recorded iteration over its ranks, with each replica counted once.
#pragma once

#include <map>

#include "lib/step/trace/trace_file.h"

namespace optbench::verify {

class LogicalNorm {
 public:
  // Sums of squares. The first two are empty where the trace does not cover the whole gradient.
  struct Sums {
    std::optional<double> before_clipping = 0;
    std::optional<double> clipped = 0;  // as the optimizer got it
    double saved = 0;
    bool is_declared = false;  // some file gave a grad_sumsq
    double with_replicas = 0;
    std::map<int, double> of_rank = {};
    DType dtype = DType::fp32;  // the coarsest
  };

  // `saved_sums` has the sum of squares of each tensor's saved gradient.
  void add(const subject::TraceFile& file, const std::vector<double>& saved_sums);
  Sums sums() const;

 private:
  struct Shard {
    std::shared_ptr<const subject::Extent> extent;
    double saved;
    std::optional<double> before_clipping;
    std::optional<double> clipped;
  };
  using Place = std::pair<Shape, std::optional<std::vector<int>>>;  // an offset, and its replicas
  using Shards = std::map<Place, std::vector<Shard>>;

  static std::optional<double> whole_sum(const Shards& shards,
                                         std::optional<double> Shard::*declared);

  std::map<std::string, Shards> tensors_;
  Sums partial_;
};

}  // namespace optbench::verify
