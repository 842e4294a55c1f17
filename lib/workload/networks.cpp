#include "lib/workload/networks.h"

#include <algorithm>

#include "lib/reference/rounding.h"
#include "lib/workload/distributions.h"
#include "lib/workload/network.h"

namespace optbench::workload {
namespace {

using reference::Purpose;
using reference::RandomStream;

class Linear final : public Network {
 public:
  static constexpr int64_t kSide = 100;

  explicit Linear(const NetworkOptions& options) : Network(linear_model(), kBatch, options) {}

 private:
  static constexpr int64_t kBatch = 8;

  // The loss is a sum, so a row's is the batch's size times its outputs.
  double differentiate(const Microbatch& microbatch) override {
    Matrix x(std::ssize(microbatch.rows), kSide);
    for (int64_t row = 0; row < x.rows(); ++row) {
      fill_normal(RandomStream(options_.seed, Purpose::batch_radius, 0, microbatch.iteration),
                  RandomStream(options_.seed, Purpose::batch_angle, 0, microbatch.iteration),
                  microbatch.rows[static_cast<size_t>(row)] * kSide, 1, {x.row(row).data(), kSide});
    }
    reference::round_nearest(DType::bf16, elements_of(x));
    Projection& layer = layers_.try_emplace(microbatch.index, options_.recipe).first->second;
    leaf(0, microbatch.index) =
        layer.weight_gradient(Matrix::Constant(x.rows(), kSide, microbatch.gain * kBatch), x);
    return kBatch * layer.forward(x, weights_[0]).cast<double>().sum();
  }

  std::map<int, Projection> layers_;  // by microbatch
};

}  // namespace

Network::Network(const Model& model, int64_t batch, const NetworkOptions& options)
    : GradientSource(options.batching), options_(options), batch_(batch) {
  for (const TensorSpec& tensor : model.tensors)
    weights_.emplace_back(as_matrix(tensor.shape).rows, as_matrix(tensor.shape).columns);
}

// A per-token loss masks one row in four, so that the microbatches differ in tokens.
std::vector<int64_t> Network::rows_of(int64_t iteration, int microbatch) const {
  const RandomStream masks(options_.seed, Purpose::token_counts, 0,
                           static_cast<uint64_t>(iteration));
  std::vector<int64_t> rows;
  const int count = batching().microbatches;
  for (int64_t row = batch_ * microbatch / count; row < batch_ * (microbatch + 1) / count; ++row) {
    if (!batching().per_token || masks.at(row) % 4 != 0) rows.push_back(row);
  }
  return rows;
}

std::optional<double> Network::prepare(int64_t iteration, const WeightReader& read) {
  for (size_t tensor = 0; tensor < weights_.size(); ++tensor)
    read(tensor, elements_of(weights_[tensor]));
  const int count = batching().microbatches;
  const float gain =
      batching().per_token ? 1 : static_cast<float>(count) / static_cast<float>(batch_);
  const auto [first, end] = options_.microbatches.value_or(std::pair(0, count));
  double loss = 0;
  leaves_.clear();
  for (int index = first; index < end; ++index) {
    const Microbatch microbatch{static_cast<uint64_t>(iteration), index, rows_of(iteration, index),
                                gain};
    if (microbatch.rows.empty()) continue;
    for (size_t tensor = 0; tensor < weights_.size(); ++tensor) {
      for (int part = 0; part < parts(tensor); ++part)
        leaves_[{tensor, part, index}].setZero(weights_[tensor].rows(), weights_[tensor].cols());
    }
    loss += differentiate(microbatch);
  }
  return loss / static_cast<double>(batching().per_token ? divisor(iteration) : batch_);
}

void Network::fill_leaf(int64_t /*iteration*/, size_t tensor, const Leaf& leaf,
                        const ElementMap& elements, std::span<float> values) const {
  if (!leaf.part && parts(tensor) > 1)
    throw std::logic_error("a network's parts must be added up in a tree");
  const auto found = leaves_.find({tensor, leaf.part.value_or(0), leaf.microbatch});
  if (found == leaves_.end()) return std::fill(values.begin(), values.end(), 0.0F);
  elements.for_each_run(values, [&](int64_t first, std::span<float> run) {
    std::copy_n(found->second.data() + first, run.size(), run.begin());
  });
}

Model linear_model() {
  return {{{.name = "weight", .shape = {Linear::kSide, Linear::kSide}, .constant = 1}}};
}

bool has_network(const std::string& model) { return model == "linear" || model == "mlp"; }

std::unique_ptr<GradientSource> make_network(const std::string& model,
                                             const NetworkOptions& options) {
  if (model == "linear") return std::make_unique<Linear>(options);
  return make_mlp(options);
}

}  // namespace optbench::workload
