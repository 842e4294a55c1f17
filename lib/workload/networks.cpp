#include "lib/workload/networks.h"

#include <algorithm>
#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/workload/distributions.h"
#include "lib/workload/projection.h"

namespace optbench::workload {
namespace {

using reference::Purpose;
using reference::RandomStream;

std::span<float> elements_of(Matrix& matrix) {
  return {matrix.data(), static_cast<size_t>(matrix.size())};
}

class Network : public GradientSource {
 public:
  Network(const Model& model, uint64_t seed) : seed_(seed) {
    for (const TensorSpec& tensor : model.tensors) {
      weights_.emplace_back(as_matrix(tensor.shape).rows, as_matrix(tensor.shape).columns);
    }
    gradients_.resize(weights_.size());
  }

  std::optional<double> prepare(int64_t iteration, const WeightReader& read) final {
    for (size_t tensor = 0; tensor < weights_.size(); ++tensor)
      read(tensor, elements_of(weights_[tensor]));
    return differentiate(static_cast<uint64_t>(iteration));
  }

  void fill(int64_t /*iteration*/, size_t tensor, int64_t first,
            std::span<float> values) const final {
    std::copy_n(gradients_[tensor].data() + first, values.size(), values.begin());
  }

 protected:
  // Sets gradients_ from weights_ on this iteration's batch, and gives the loss.
  virtual double differentiate(uint64_t iteration) = 0;

  uint64_t seed_;
  std::vector<Matrix> weights_;
  std::vector<Matrix> gradients_;
};

class Linear final : public Network {
 public:
  static constexpr int64_t kSide = 100;

  Linear(const Fp8Recipe& recipe, uint64_t seed) : Network(linear_model(), seed), layer_(recipe) {}

 private:
  static constexpr int64_t kBatch = 8;

  double differentiate(uint64_t iteration) override {
    Matrix x(kBatch, kSide);
    fill_normal(RandomStream(seed_, Purpose::batch_radius, 0, iteration),
                RandomStream(seed_, Purpose::batch_angle, 0, iteration), 0, 1, elements_of(x));
    reference::round_nearest(DType::bf16, elements_of(x));
    gradients_[0] = layer_.weight_gradient(Matrix::Ones(kBatch, kSide), x);
    return layer_.forward(x, weights_[0]).cast<double>().sum();
  }

  Projection layer_;
};

class Mlp final : public Network {
 public:
  // Each splits eight ways, and none is a multiple of 128.
  static constexpr int64_t kVocabulary = 96;
  static constexpr int64_t kHidden = 40;
  static constexpr int64_t kInner = 136;

  Mlp(const Fp8Recipe& recipe, uint64_t seed)
      : Network(mlp_model(), seed), up_(recipe), down_(recipe) {}

 private:
  enum Tensor : uint8_t { kEmbedding, kNorm, kUp, kDown };
  static constexpr int64_t kBatch = 64;
  static constexpr float kNormEps = 1e-5F;

  struct Example {
    int64_t token;
    int64_t next;
  };

  // Each token has two successors, which follow it three times and once in four.
  Example example(uint64_t iteration, int64_t row) const {
    const uint32_t bits = RandomStream(seed_, Purpose::batch_tokens, 0, iteration).at(row);
    const int64_t token = (bits >> 2) % kVocabulary;
    return {token, RandomStream(seed_, Purpose::language, bits % 4 == 0 ? 1 : 0, 0).at(token) %
                       kVocabulary};
  }

  // Replaces the logits with the mean loss's gradient.
  static double cross_entropy(const std::vector<Example>& batch, Matrix& logits) {
    double loss = 0;
    for (int64_t row = 0; row < kBatch; ++row) {
      const int64_t target = batch[static_cast<size_t>(row)].next;
      auto scores = logits.row(row).array();
      scores -= scores.maxCoeff();
      const double chosen = scores(target);
      scores = scores.exp();
      const float total = scores.sum();
      loss += std::log(static_cast<double>(total)) - chosen;
      scores /= total;
      scores(target) -= 1;
    }
    logits /= kBatch;
    return loss / kBatch;
  }

  double differentiate(uint64_t iteration) override {
    const Matrix& embedding = weights_[kEmbedding];
    const auto gain = weights_[kNorm].row(0).array();
    std::vector<Example> batch;
    Matrix x(kBatch, kHidden);
    for (int64_t row = 0; row < kBatch; ++row)
      x.row(row) = embedding.row(batch.emplace_back(example(iteration, row)).token);

    const Eigen::ArrayXf inverse_rms =
        (x.array().square().rowwise().mean() + kNormEps).sqrt().inverse();
    const Matrix unit = x.array().colwise() * inverse_rms;
    const Matrix normed = unit.array().rowwise() * gain;
    const Matrix rectified = up_.forward(normed, weights_[kUp]).cwiseMax(0);
    const Matrix activated = rectified.array().square();
    const Matrix hidden = x + down_.forward(activated, weights_[kDown]);
    Matrix d_logits = hidden * embedding.transpose();
    const double loss = cross_entropy(batch, d_logits);

    const Matrix d_hidden = d_logits * embedding;
    gradients_[kDown] = down_.weight_gradient(d_hidden, activated);
    const Matrix d_up =
        down_.input_gradient(d_hidden, weights_[kDown]).array() * (2 * rectified.array());
    gradients_[kUp] = up_.weight_gradient(d_up, normed);
    const Matrix d_normed = up_.input_gradient(d_up, weights_[kUp]);
    gradients_[kNorm] = d_normed.cwiseProduct(unit).colwise().sum();
    const Matrix d_unit = d_normed.array().rowwise() * gain;
    const Eigen::ArrayXf along_unit = d_unit.cwiseProduct(unit).rowwise().mean();
    const Matrix d_x =
        d_hidden.array() +
        (d_unit.array() - unit.array().colwise() * along_unit).colwise() * inverse_rms;
    gradients_[kEmbedding] = d_logits.transpose() * hidden;
    for (int64_t row = 0; row < kBatch; ++row)
      gradients_[kEmbedding].row(batch[static_cast<size_t>(row)].token) += d_x.row(row);
    return loss;
  }

  Projection up_;
  Projection down_;
};

}  // namespace

Model linear_model() {
  return {{{.name = "weight", .shape = {Linear::kSide, Linear::kSide}, .constant = 1}}};
}

Model mlp_model() {
  return {{{"embedding.weight", {Mlp::kVocabulary, Mlp::kHidden}},
           {.name = "norm.weight", .shape = {Mlp::kHidden}, .constant = 1},
           {"up_proj.weight", {Mlp::kInner, Mlp::kHidden}},
           {"down_proj.weight", {Mlp::kHidden, Mlp::kInner}}}};
}

bool has_network(const std::string& model) { return model == "linear" || model == "mlp"; }

std::unique_ptr<GradientSource> make_network(const std::string& model, const Fp8Recipe& recipe,
                                             uint64_t seed) {
  if (model == "linear") return std::make_unique<Linear>(recipe, seed);
  return std::make_unique<Mlp>(recipe, seed);
}

}  // namespace optbench::workload
