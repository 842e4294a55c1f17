// The base class of the trained networks. It reads the weights, splits each batch into microbatches
// and keeps each microbatch's gradients, which are the leaves of gradient_source.h.
#pragma once

#include <map>
#include <vector>

#include "lib/workload/networks.h"
#include "lib/workload/projection.h"

namespace optbench::workload {

inline std::span<float> elements_of(Matrix& matrix) {
  return {matrix.data(), static_cast<size_t>(matrix.size())};
}

class Network : public GradientSource {
 public:
  Network(const Model& model, int64_t batch, const NetworkOptions& options);

  bool is_trained() const final { return true; }
  int parts(size_t /*tensor*/) const override { return 1; }
  int64_t tokens(int64_t iteration, int microbatch) const final {
    return std::ssize(rows_of(iteration, microbatch));
  }
  std::optional<double> prepare(int64_t iteration, const WeightReader& read) final;
  void fill_leaf(int64_t iteration, size_t tensor, const Leaf& leaf, const ElementMap& elements,
                 std::span<float> values) const final;

 protected:
  struct Microbatch {
    uint64_t iteration;
    int index;
    std::vector<int64_t> rows;  // indices into the whole batch; never empty
    float gain;                 // the factor on each row's loss in the gradients
  };

  // Sets the microbatch's leaves from weights_, and gives the sum of its rows' losses.
  virtual double differentiate(const Microbatch& microbatch) = 0;
  Matrix& leaf(size_t tensor, int microbatch, int part = 0) {
    return leaves_.at({tensor, part, microbatch});
  }

  NetworkOptions options_;
  std::vector<Matrix> weights_;

 private:
  std::vector<int64_t> rows_of(int64_t iteration, int microbatch) const;

  int64_t batch_;
  std::map<std::tuple<size_t, int, int>, Matrix> leaves_;  // by tensor, part and microbatch
};

std::unique_ptr<GradientSource> make_mlp(const NetworkOptions& options);

}  // namespace optbench::workload
