// Adds up a gradient's leaves in the fixed pairwise tree, with the reference's arithmetic.
#pragma once

#include <deque>
#include <vector>

#include "lib/core/dtype.h"
#include "lib/core/host/float_buffer.h"
#include "lib/workload/gradient_source.h"

namespace optbench::workload {

// Each thread needs its own GradientTree. A result is valid until the next sum_all() or sum().
class GradientTree {
 public:
  struct Request {
    int64_t iteration = 0;
    size_t tensor = 0;
    ElementMap elements;
    size_t length = 0;
    // Each leaf is multiplied by the loss scale; it and every node are rounded to the dtype.
    DType dtype = DType::fp32;
    double loss_scale = 1;
    bool keeps_exact_sums = false;

    bool is_narrowed() const { return dtype != DType::fp32 || loss_scale != 1; }
  };

  explicit GradientTree(const GradientSource& source) : source_(&source) {}

  // Computes the whole gradient: the sum of all leaves, over the source's divisor.
  void sum_all(const Request& request);
  // Computes one rank's contribution, undivided. `leaves` must be in ascending order.
  void sum(const Request& request, std::span<const int> leaves);

  // The sum as the job would hold it: multiplied by the loss scale, and rounded to the dtype.
  std::span<const float> stored() const {
    return is_narrowed_ ? nodes_.front().stored : nodes_.front().wide;
  }
  // The same tree in fp32, with no loss scale.
  std::span<const float> unnarrowed() const { return nodes_.front().wide; }
  // With `keeps_exact_sums`: the sums, in double, of the stored leaves and of their absolute
  // values. sum_all() divides both by the divisor.
  std::span<const double> exact() const { return exact_; }
  std::span<const double> magnitude() const { return magnitude_; }

  double divisor() const { return divisor_; }

 private:
  struct Node {
    FloatBuffer wide;
    FloatBuffer stored;
  };

  void start(const Request& request);
  void make_leaf(const Request& request, const Leaf& leaf, Node& node);
  void add_up(const Request& request, std::span<const int> leaves, int first, int end,
              size_t depth);

  const GradientSource* source_;
  std::deque<Node> nodes_{1};  // one for each depth
  bool is_narrowed_ = false;
  double divisor_ = 1;
  std::vector<int> all_leaves_;
  std::vector<double> exact_;
  std::vector<double> magnitude_;
};

}  // namespace optbench::workload
