#include "lib/workload/gradient_tree.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "lib/reference/rounding.h"

namespace optbench::workload {
namespace {

void add(const FloatBuffer& addends, FloatBuffer& sums) {
  std::transform(sums.begin(), sums.end(), addends.begin(), sums.begin(), std::plus());
}

template <class Numbers>
void multiply(float factor, Numbers& values) {
  for (auto& value : values) value *= factor;
}

}  // namespace

void GradientTree::start(const Request& request) {
  is_narrowed_ = request.is_narrowed();
  exact_.assign(request.keeps_exact_sums ? request.length : 0, 0.0);
  magnitude_.assign(exact_.size(), 0.0);
}

void GradientTree::sum_all(const Request& request) {
  const int microbatches = source_->batching().microbatches;
  Node& root = nodes_.front();
  // The parts of one synthetic microbatch do not overlap, so they add up to it exactly.
  if (microbatches == 1 && !source_->is_trained()) {
    start(request);
    make_leaf(request, {}, root);
  } else {
    all_leaves_.resize(static_cast<size_t>(source_->parts(request.tensor)) *
                       static_cast<size_t>(microbatches));
    std::iota(all_leaves_.begin(), all_leaves_.end(), 0);
    sum(request, all_leaves_);
  }
  divisor_ = static_cast<double>(source_->divisor(request.iteration));
  const auto factor = static_cast<float>(1 / divisor_);
  if (factor == 1) return;
  multiply(factor, root.wide);
  multiply(factor, exact_);
  multiply(factor, magnitude_);
  if (!is_narrowed_) return;
  multiply(factor, root.stored);
  reference::round_nearest(request.dtype, root.stored);
}

void GradientTree::sum(const Request& request, std::span<const int> leaves) {
  start(request);
  if (!leaves.empty())
    return add_up(request, leaves, 0,
                  source_->parts(request.tensor) * source_->batching().microbatches, 0);
  // Only a negative zero leaves every sum as it is.
  nodes_.front().wide.assign(request.length, -0.0F);
  nodes_.front().stored = nodes_.front().wide;
}

void GradientTree::make_leaf(const Request& request, const Leaf& leaf, Node& node) {
  node.wide.resize(request.length);
  source_->fill_leaf(request.iteration, request.tensor, leaf, request.elements, node.wide);
  if (is_narrowed_) {
    node.stored = node.wide;
    multiply(static_cast<float>(request.loss_scale), node.stored);
    reference::round_nearest(request.dtype, node.stored);
  }
  const FloatBuffer& values = is_narrowed_ ? node.stored : node.wide;
  for (size_t i = 0; i < exact_.size(); ++i) {
    exact_[i] += values[i];
    magnitude_[i] += std::fabs(values[i]);
  }
}

// Leaves the sum of those of [first, end) that are among `leaves`, which is not empty, at `depth`.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the logarithm of the leaves
void GradientTree::add_up(const Request& request, std::span<const int> leaves, int first, int end,
                          size_t depth) {
  if (nodes_.size() <= depth) nodes_.emplace_back();
  Node& node = nodes_[depth];
  const int microbatches = source_->batching().microbatches;
  if (leaves.size() == 1)
    return make_leaf(request, {leaves[0] / microbatches, leaves[0] % microbatches}, node);
  const int middle = middle_of(first, end);
  const auto left =
      static_cast<size_t>(std::lower_bound(leaves.begin(), leaves.end(), middle) - leaves.begin());
  if (left == 0) return add_up(request, leaves, middle, end, depth);
  add_up(request, leaves.first(left), first, middle, depth);
  if (left == leaves.size()) return;
  add_up(request, leaves.subspan(left), middle, end, depth + 1);
  add(nodes_[depth + 1].wide, node.wide);
  if (!is_narrowed_) return;
  add(nodes_[depth + 1].stored, node.stored);
  reference::round_nearest(request.dtype, node.stored);
}

}  // namespace optbench::workload
