// Muon's update has no useful bound for each element. Five iterations multiply a rounding error by
// up to 485, and an honest bf16 update of rank 8 is 30 to 70% away from the exact one. But the
// update must keep the singular vectors of the iteration's input X, and take each singular value
// through the iteration's polynomial. So X is decomposed in FP64, and the update O is recovered
// from the weights. There are four tests. The first two look along each pair of singular vectors
// u, v whose value stands clear of bf16's rounding.
//
//   band      Each u' O v lies in the interval to which rounding can take its singular value.
//   symmetry  The rest of u' O and of O v is small; it is zero if O X' and X' O are symmetric. Its
//             antisymmetric part, whose errors the iteration amplifies least, has a tighter limit.
//   size      The norm of O is not too large. This covers the directions that the others leave out.
//   decay     The errors of O hold no multiple of the weights.
//
// The limits of symmetry and size are relative to the twin (honest_twin.h), an honest step from the
// same state, which shows how large the errors are for this very matrix.
#include "lib/verify/matrix/matrix_test.h"

#include <cmath>

#include "lib/reference/rounding.h"
#include "lib/verify/bounds/step_bound.h"
#include "lib/verify/matrix/decay_grid.h"
#include "lib/verify/matrix/honest_twin.h"
#include "lib/verify/matrix/matrix_input.h"
#include "lib/verify/matrix/singular_directions.h"

namespace optbench::verify {
namespace {

using Eigen::ArrayXd;
using Eigen::Index;
using Eigen::MatrixXf;

// The limits are empirical: benchmarks/muon_trials.py measures their error rates.
constexpr double kBandLimit = 1.5;     // on the RMS of the distances, in half-widths
constexpr double kLoneValueLimit = 4;  // on the largest of them
constexpr double kSymmetryLimit = 3;   // in the twin's errors
constexpr double kTurnLimit = 2.25;    // the same, for the part that the iteration does not amplify
constexpr double kSizeLimit = 2;       // in the twin's norms
constexpr double kDecayLimit = 8;      // in standard errors
// The errors of the norm that are tried, on each side of none, up to one roundoff of bf16.
constexpr int kNormErrorsTried = 4;

// Whether the gradient only rescales the momentum. Each step may then repeat the same rounding
// errors, which the weights add up, so that those errors pass for a decay.
bool repeats_itself(const MatrixStep& step) {
  const auto wide = [](const std::vector<float>& values) -> Eigen::VectorXd {
    return Eigen::VectorXf::Map(values.data(), std::ssize(values)).cast<double>().normalized();
  };
  return std::fabs(wide(step.grad).dot(wide(step.old_momentum))) > 1 - 0x1p-10;
}

}  // namespace

// One matrix. What it keeps of updates is in units of `unit_`, the lr times the first scale.
class MatrixTest::Part {
 public:
  Part(const MatrixStep& step, const MatrixPart& part, const std::vector<float>& input,
       const MuonFormula& formula, bool may_fit_decay)
      : rows_(part.rows()),
        columns_(part.columns),
        old_(wide_matrix(part, step.old_weights)),
        new_(wide_matrix(part, step.new_weights)),
        decay_(decay_of(formula)),
        unit_(step_of(formula)) {
    const Storage& storage = step.tensor.storage;
    const SlotFormat& weight = storage.format(storage.weight());
    roundoff_ = unit_roundoff(weight.dtype) * (weight.rounding == Rounding::stochastic ? 2 : 1);
    const MatrixXf x = wide_matrix(part, input);
    norm = norm_of(x);
    if (norm == 0 || unit_ == 0) return;
    // Rounding to 16-bit weights loses more of an update where the weights are large, which looks
    // like a decay.
    fits_decay_ = may_fit_decay && (weight.lossless() || decay_ > 4 * roundoff_);
    const SingularDirections directions(x / static_cast<float>(norm));
    values_ = directions.values;
    spread_ = directions.spread;
    const MatrixXf update = update_in(old_ - new_);
    update_ = directions.project(update);
    update_norm_ = norm_of(update);
    weights_ = directions.project(old_);
    run_twin(step, x, formula, directions);
    if (weight.lossless()) find_grid(formula);
  }

  MatrixFit fit(const MuonFormula& formula) const {
    if (values_.empty()) return {.size = decay_alone(formula)};
    const double gain = step_of(formula) / unit_;
    const double more_decay = (decay_of(formula) - decay_) / unit_;
    const Projection update = update_.minus(more_decay, weights_);
    MatrixFit fit;
    fit.band = band_ratio(formula, update.along, gain);
    fit.symmetry = symmetry_ratio(update);
    fit.size = (update_norm_ - std::fabs(more_decay) * norm_of(old_)) /
               (kSizeLimit * std::max(std::fabs(gain), 1.0) * twin_norm_);
    if (fits_decay_) {
      const auto [excess, error] = decay_excess();
      fit.decay = std::fabs(excess - more_decay) / (kDecayLimit * error + 2 * roundoff_ / unit_);
    }
    if (grid_ && grid_->rules_out(decay_of(formula))) fit.decay = std::max(fit.decay, 2.0);
    return fit;
  }

  // Adds to the two sums whose quotient is the least-squares gain.
  void add_to_gain(const MuonFormula& formula, double& product, double& square) const {
    if (values_.empty()) return;
    const ArrayXd exact = exact_values(formula) * (step_of(formula) / unit_);
    product += (exact * update_.along).sum();
    square += exact.square().sum();
  }

  // As a share of the weight.
  double fitted_decay() const {
    return decay_ + (values_.empty() ? 0 : decay_excess().first * unit_);
  }

  double norm = 0;  // of the input
  UpdateSizes sizes;

 private:
  double step_of(const MuonFormula& formula) const {
    return formula.values.lr * formula.scale(rows_, columns_);
  }

  double decay_of(const MuonFormula& formula) const {
    return formula.values.weight_decay *
           (formula.scales_decay ? step_of(formula) : formula.values.lr);
  }

  double divisor_of(const MuonFormula& formula) const {
    return formula.adds_eps ? norm + formula.values.eps : std::max(norm, formula.values.eps);
  }

  MatrixXf update_in(const MatrixXf& fall) const {
    return ((fall.cast<double>() - decay_ * old_.cast<double>()) / unit_).cast<float>();
  }

  ArrayXd exact_values(const MuonFormula& formula) const {
    ArrayXd exact(std::ssize(values_));
    for (Index i = 0; const SingularValue& singular : values_)
      exact[i++] = iterated(singular.value * norm / divisor_of(formula), formula.steps);
    return exact;
  }

  void run_twin(const MatrixStep& step, MatrixXf x, const MuonFormula& formula,
                const SingularDirections& directions) {
    reference::round_nearest(step.tensor.arithmetic.math,
                             {x.data(), static_cast<size_t>(x.size())});
    const auto fall_by = [&](const MatrixXf& update) {
      return stored_fall(step.tensor, old_, decay_, static_cast<float>(unit_) * update);
    };
    const MatrixXf twin = twin_iteration(x, divisor_of(formula), formula.steps);
    const MatrixXf fall = fall_by(twin);
    const Projection stored = directions.project(update_in(fall));
    twin_along_ = directions.project(twin).along;
    twin_errors_ = stored.dot(stored);
    twin_turns_ = stored.squared_turns();
    twin_norm_ = std::max(norm_of(twin), norm_of(update_in(fall)));
    const ArrayXd magnitudes = unit_ * twin.reshaped().cast<double>().array().abs();
    sizes = {magnitudes.sum(), (fall.reshaped().array() == 0).select(magnitudes, 0).sum()};
    // An update with less noise than the twin's has smaller entries, and more of those round away.
    const ArrayXd exact = exact_values(formula);
    const ArrayXd kept = directions.project(update_in(fall_by(directions.with(exact)))).along;
    least_kept_ = (stored.along - twin_along_).min(kept - exact).min(0);
    most_kept_ = (stored.along - twin_along_).max(kept - exact).max(0);
  }

  void find_grid(const MuonFormula& formula) {
    const Hyperparameters& values = formula.values;
    const auto flat = [](const MatrixXf& matrix) {
      return std::span(matrix.data(), static_cast<size_t>(matrix.size()));
    };
    // An implementation applies the scale after its last rounding, or before it.
    grid_ =
        DecayGrid::find(flat(old_), flat(new_), std::array{unit_, values.lr},
                        std::array{decay_, 0.0, values.weight_decay * unit_, values.weight_decay});
  }

  double symmetry_ratio(const Projection& update) const {
    // Errors grow with the update, so one that is too large is no sign of wrong vectors.
    const double growth = std::max(1.0, update.along.matrix().norm() / twin_along_.matrix().norm());
    // Where there are few entries or few directions, the twin may have been lucky.
    const double least = kBf16Roundoff * (1 + 4 / std::sqrt(static_cast<double>(old_.rows()))) *
                         twin_along_.abs().maxCoeff();
    const auto directions = static_cast<double>(values_.size());
    const auto in_twins = [&](const ArrayXd& squares, const ArrayXd& twins, double floor) {
      return std::sqrt((squares / (twins + floor * floor)).mean()) / growth;
    };
    return std::max(
        in_twins(update.dot(update), twin_errors_, 4 * least) /
            (kSymmetryLimit * (1 + 1 / directions)),
        in_twins(update.squared_turns(), twin_turns_, least) / (kTurnLimit * (1 + 2 / directions)));
  }

  // With no input or no lr, only the decay may change a weight.
  double decay_alone(const MuonFormula& formula) const {
    const auto weights = old_.cast<double>().array();
    const double decay = decay_of(formula);
    const Eigen::ArrayXXd error = ((1 - decay) * weights - new_.cast<double>().array()).abs();
    // A scale may be that of the largest weight.
    const double largest = weights.abs().maxCoeff();
    return error.maxCoeff() / (4 * roundoff_ * (1 + decay) * largest + kFlushedToZero);
  }

  double band_ratio(const MuonFormula& formula, const ArrayXd& along, double gain) const {
    const double shrink = norm / divisor_of(formula);
    const ArrayXd noise =
        2 * (twin_errors_ / static_cast<double>(old_.rows() + old_.cols())).sqrt();
    double best = kInfinity;
    for (int turn = -kNormErrorsTried; turn <= kNormErrorsTried; ++turn) {
      const double factor = 1 + kBf16Roundoff * turn / kNormErrorsTried;
      ArrayXd distances(along.size());
      for (Index i = 0; SingularValue singular : values_) {
        singular.value *= shrink;
        const Band band = band_of(singular, factor, spread_ * shrink, formula.steps);
        // The scale and the lr may each be rounded to bf16.
        const double margin =
            noise[i] + 2 * kBf16Roundoff * std::fabs(gain) * std::max(band.high, -band.low);
        const double low = std::min(gain * band.low, gain * band.high) + least_kept_[i] - margin;
        const double high = std::max(gain * band.low, gain * band.high) + most_kept_[i] + margin;
        distances[i] = std::fabs(2 * along[i] - low - high) / (high - low + kFlushedToZero);
        ++i;
      }
      best = std::min(best, std::max(std::sqrt(distances.square().mean()) / kBandLimit,
                                     distances.maxCoeff() / kLoneValueLimit));
    }
    return best;
  }

  // The multiple of the weights that the update's errors hold, and its standard error. The larger
  // of two estimates of that is taken: over all entries, and over the directions.
  std::pair<double, double> decay_excess() const {
    const ArrayXd trust = 1 / (twin_errors_ + 0x1p-20 * twin_along_.square().maxCoeff());
    const double information = (trust * weights_.dot(weights_)).sum();
    if (!(information > 0)) return {0, kInfinity};
    const double excess = (trust * update_.dot(weights_)).sum() / information;
    const Projection rest = update_.minus(excess, weights_);
    // An entry between two of the directions is seen from both.
    const double by_entries =
        2 * (trust * rest.dot(rest)).sum() / static_cast<double>(rest.across.size()) * information;
    const double by_directions = 2 * (trust * rest.dot(weights_)).square().sum();
    if (rest.across.size() < kLeastEntriesForDecay) return {excess, kInfinity};
    return {excess, std::sqrt(std::max(by_entries, by_directions)) / information};
  }

  // With fewer, the standard error is itself too uncertain.
  static constexpr Index kLeastEntriesForDecay = 256;

  int64_t rows_;
  int64_t columns_;
  MatrixXf old_;
  MatrixXf new_;
  double decay_;
  double unit_;
  double roundoff_ = 0;  // of a weight
  bool fits_decay_ = false;
  std::optional<DecayGrid> grid_;

  std::vector<SingularValue> values_;  // empty if there is no input or no lr
  double spread_ = 0;
  Projection update_;
  Projection weights_;
  double update_norm_ = 0;

  ArrayXd twin_along_;
  ArrayXd twin_errors_;  // the squares of what each direction has across it, once it is stored
  ArrayXd twin_turns_;
  double twin_norm_ = 0;
  // What storing the weights takes from each singular value of an honest update, and adds to it.
  ArrayXd least_kept_;
  ArrayXd most_kept_;
};

MatrixTest::MatrixTest(const MatrixStep& step, const MuonFormula& formula) {
  const std::vector<float> input = input_of(step, formula.input);
  const std::vector<MatrixPart> parts = formula.input.matrices.parts();
  const bool may_fit_decay = !repeats_itself(step);
  parts_.reserve(parts.size());
  for (const MatrixPart& part : parts)
    parts_.emplace_back(step, part, input, formula, may_fit_decay);
}

MatrixTest::MatrixTest(MatrixTest&& other) noexcept = default;
MatrixTest& MatrixTest::operator=(MatrixTest&& other) noexcept = default;
MatrixTest::~MatrixTest() = default;

MatrixFit MatrixTest::fit(const MuonFormula& formula) const {
  MatrixFit worst;
  for (const Part& part : parts_) {
    const MatrixFit own = part.fit(formula);
    for (const auto test :
         {&MatrixFit::band, &MatrixFit::symmetry, &MatrixFit::size, &MatrixFit::decay}) {
      worst.*test = std::max(worst.*test, own.*test);
      if (std::isnan(own.*test)) worst.*test = kInfinity;
    }
  }
  return worst;
}

double MatrixTest::fitted_gain(const MuonFormula& formula) const {
  double product = 0;
  double square = 0;
  for (const Part& part : parts_) part.add_to_gain(formula, product, square);
  return formula.gain * (square > 0 ? product / square : 1);
}

double MatrixTest::fitted_decay(const MuonFormula& formula) const {
  double sum = 0;
  for (const Part& part : parts_) sum += part.fitted_decay();
  return sum / static_cast<double>(parts_.size()) / formula.values.lr;
}

UpdateSizes MatrixTest::update_sizes() const {
  UpdateSizes sum;
  for (const Part& part : parts_) sum = {sum.all + part.sizes.all, sum.lost + part.sizes.lost};
  return sum;
}

double MatrixTest::least_norm() const {
  double least = kInfinity;
  for (const Part& part : parts_) least = part.norm > 0 ? std::min(least, part.norm) : least;
  return least;
}

}  // namespace optbench::verify
