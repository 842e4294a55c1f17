// The embedding and head are vocabulary-parallel, the up projection is column-parallel and the down
// projection row-parallel, as in Megatron.
#include <cmath>

#include "lib/reference/random.h"
#include "lib/workload/network.h"

namespace optbench::workload {
namespace {

using reference::Purpose;
using reference::RandomStream;

// Each splits eight ways, and none is a multiple of 128.
constexpr int64_t kVocabulary = 96;
constexpr int64_t kHidden = 40;
constexpr int64_t kInner = 136;
constexpr int64_t kBatch = 64;
constexpr float kNormEps = 1e-5F;

class Mlp final : public Network {
 public:
  explicit Mlp(const NetworkOptions& options)
      : Network(mlp_model(), kBatch, options),
        chunks_(options.is_chunked ? kSequenceParts : 1),
        words_(kVocabulary / chunks_),
        inner_(kInner / chunks_),
        own_count_(options.tp == nullptr ? chunks_ : chunks_ / options.tp->size()),
        first_own_(options.tp == nullptr ? 0 : own_count_ * options.tp->rank()) {}

  int parts(size_t tensor) const override {
    return tensor == kNorm && options_.sequence_parallel ? chunks_ : 1;
  }

 private:
  enum Tensor : uint8_t { kEmbedding, kNorm, kUp, kDown };

  struct Example {
    int64_t token;
    int64_t next;
  };

  // What one chunk keeps from the forward pass, and its FP8 scales.
  struct Chunk {
    int index;
    Projection up;
    Projection down;
    Matrix embedding = {};
    Matrix up_weight = {};
    Matrix down_weight = {};
    Matrix rectified = {};
    Matrix activated = {};
    Matrix scores = {};  // logits, and then the loss's gradient
  };

  // Each token has two successors, which follow it three times and once in four.
  Example example(uint64_t iteration, int64_t row) const {
    const uint32_t bits = RandomStream(options_.seed, Purpose::batch_tokens, 0, iteration).at(row);
    const int64_t token = (bits >> 2) % kVocabulary;
    return {token,
            RandomStream(options_.seed, Purpose::language, bits % 4 == 0 ? 1 : 0, 0).at(token) %
                kVocabulary};
  }

  std::vector<Chunk>& own_chunks(int microbatch) {
    std::vector<Chunk>& own = chunks_by_microbatch_[microbatch];
    while (std::ssize(own) < own_count_)
      own.push_back({first_own_ + static_cast<int>(own.size()), Projection(options_.recipe),
                     Projection(options_.recipe)});
    for (Chunk& chunk : own) {
      chunk.embedding = weights_[kEmbedding].middleRows(chunk.index * words_, words_);
      chunk.up_weight = weights_[kUp].middleRows(chunk.index * inner_, inner_);
      chunk.down_weight = weights_[kDown].middleCols(chunk.index * inner_, inner_);
    }
    return own;
  }

  // Every chunk's result, from whichever rank has it, summed or else the largest.
  Matrix over_chunks(std::vector<Chunk>& own, const std::function<Matrix(Chunk&)>& compute,
                     bool sums = true) const {
    Matrix all;
    int64_t rows = 0;
    for (Chunk& chunk : own) {
      const Matrix part = compute(chunk);
      rows = part.rows();
      all.resize(chunks_ * rows, part.cols());
      all.middleRows(chunk.index * rows, rows) = part;
    }
    if (own_count_ < chunks_) {
      options_.tp->all_gather(
          "a product of the network", all.data(),
          elements_of(all).size_bytes() / static_cast<size_t>(options_.tp->size()));
    }
    Matrix result = all.topRows(rows);
    for (int chunk = 1; chunk < chunks_; ++chunk) {
      const Matrix part = all.middleRows(chunk * rows, rows);
      result = sums ? Matrix(result + part) : Matrix(result.cwiseMax(part));
    }
    return result;
  }

  // Calls visit(row, word in the chunk) for each row whose chosen word the chunk has.
  template <class Visit>
  void for_each_word(const Chunk& chunk, const std::vector<Example>& batch, int64_t Example::*word,
                     Visit visit) const {
    for (int64_t row = 0; row < std::ssize(batch); ++row) {
      const int64_t chosen = batch[static_cast<size_t>(row)].*word;
      if (chosen / words_ == chunk.index) visit(row, chosen % words_);
    }
  }

  // Replaces the logits with the loss's gradient, and gives the sum of the rows' losses.
  double cross_entropy(const std::vector<Example>& batch, float gain,
                       std::vector<Chunk>& own) const {
    const Matrix largest = over_chunks(
        own, [](Chunk& chunk) -> Matrix { return chunk.scores.rowwise().maxCoeff(); }, false);
    const Matrix sums = over_chunks(own, [&](Chunk& chunk) {
      Matrix part = Matrix::Zero(std::ssize(batch), 2);
      chunk.scores.colwise() -= largest.col(0);
      for_each_word(chunk, batch, &Example::next,
                    [&](int64_t row, int64_t word) { part(row, 1) = chunk.scores(row, word); });
      chunk.scores = chunk.scores.array().exp();
      part.col(0) = chunk.scores.rowwise().sum();
      return part;
    });
    for (Chunk& chunk : own) {
      chunk.scores.array().colwise() /= sums.col(0).array();
      for_each_word(chunk, batch, &Example::next,
                    [&](int64_t row, int64_t word) { chunk.scores(row, word) -= 1; });
      chunk.scores *= gain;
    }
    double loss = 0;
    for (int64_t row = 0; row < sums.rows(); ++row)
      loss += std::log(static_cast<double>(sums(row, 0))) - sums(row, 1);
    return loss;
  }

  double differentiate(const Microbatch& microbatch) override {
    std::vector<Example> batch;
    for (const int64_t row : microbatch.rows) batch.push_back(example(microbatch.iteration, row));
    std::vector<Chunk>& own = own_chunks(microbatch.index);
    const auto gain = weights_[kNorm].row(0).array();

    const Matrix x = over_chunks(own, [&](Chunk& chunk) {
      Matrix part = Matrix::Zero(std::ssize(batch), kHidden);
      for_each_word(chunk, batch, &Example::token,
                    [&](int64_t row, int64_t word) { part.row(row) = chunk.embedding.row(word); });
      return part;
    });
    const Eigen::ArrayXf inverse_rms =
        (x.array().square().rowwise().mean() + kNormEps).sqrt().inverse();
    const Matrix unit = x.array().colwise() * inverse_rms;
    const Matrix normed = unit.array().rowwise() * gain;
    const Matrix hidden = x + over_chunks(own, [&](Chunk& chunk) {
                            chunk.rectified = chunk.up.forward(normed, chunk.up_weight).cwiseMax(0);
                            chunk.activated = chunk.rectified.array().square();
                            return chunk.down.forward(chunk.activated, chunk.down_weight);
                          });
    for (Chunk& chunk : own) chunk.scores = hidden * chunk.embedding.transpose();
    const double loss = cross_entropy(batch, microbatch.gain, own);

    const Matrix d_hidden =
        over_chunks(own, [](Chunk& chunk) -> Matrix { return chunk.scores * chunk.embedding; });
    const Matrix d_normed = over_chunks(own, [&](Chunk& chunk) {
      leaf(kDown, microbatch.index).middleCols(chunk.index * inner_, inner_) =
          chunk.down.weight_gradient(d_hidden, chunk.activated);
      const Matrix d_up = chunk.down.input_gradient(d_hidden, chunk.down_weight).array() *
                          (2 * chunk.rectified.array());
      leaf(kUp, microbatch.index).middleRows(chunk.index * inner_, inner_) =
          chunk.up.weight_gradient(d_up, normed);
      return chunk.up.input_gradient(d_up, chunk.up_weight);
    });
    set_norm_leaves(microbatch.index, d_normed.cwiseProduct(unit));
    const Matrix d_unit = d_normed.array().rowwise() * gain;
    const Eigen::ArrayXf along_unit = d_unit.cwiseProduct(unit).rowwise().mean();
    const Matrix d_x =
        d_hidden.array() +
        (d_unit.array() - unit.array().colwise() * along_unit).colwise() * inverse_rms;
    for (const Chunk& chunk : own) {
      Matrix d_embedding = chunk.scores.transpose() * hidden;
      for_each_word(chunk, batch, &Example::token,
                    [&](int64_t row, int64_t word) { d_embedding.row(word) += d_x.row(row); });
      leaf(kEmbedding, microbatch.index).middleRows(chunk.index * words_, words_) = d_embedding;
    }
    return loss;
  }

  // Under sequence parallelism, a chunk's rank sums only that chunk of the rows.
  void set_norm_leaves(int microbatch, const Matrix& by_row) {
    const int count = parts(kNorm);
    for (int part = count == 1 ? 0 : first_own_; part < std::min(count, first_own_ + own_count_);
         ++part) {
      for (int64_t row = by_row.rows() * part / count; row < by_row.rows() * (part + 1) / count;
           ++row)
        leaf(kNorm, microbatch, part) += by_row.row(row);
    }
  }

  int chunks_;
  int64_t words_;  // in a chunk, like the next
  int64_t inner_;
  int own_count_;
  int first_own_;
  std::map<int, std::vector<Chunk>> chunks_by_microbatch_;
};

}  // namespace

Model mlp_model() {
  return {{{"embedding.weight", {kVocabulary, kHidden}},
           {.name = "norm.weight", .shape = {kHidden}, .constant = 1},
           {"up_proj.weight", {kInner, kHidden}},
           {"down_proj.weight", {kHidden, kInner}}}};
}

std::unique_ptr<GradientSource> make_mlp(const NetworkOptions& options) {
  return std::make_unique<Mlp>(options);
}

}  // namespace optbench::workload
