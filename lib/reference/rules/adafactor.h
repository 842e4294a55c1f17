#pragma once

#include <algorithm>

#include "lib/reference/update_rules.h"

namespace optbench::reference {

// A vector is not factored: its row moment has a value for each weight, and it has no other.
template <class Real>
struct Rule<Algorithm::adafactor, Real> {
  struct Direction {
    Real row;
    Real column;
    Real d;
  };

  explicit Rule(const Update& update)
      : gradient(update, false),
        stack(update.shape),
        is_factored(update.shape.size() >= 2),
        adds_eps(update.values.choice("form") == "transformers"),
        scales(update.values["scale_parameter"] != 0),
        w(static_cast<Real>(weight_of_step(update))),
        b(static_cast<Real>(1 - weight_of_step(update))),
        added(static_cast<Real>(adds_eps ? update.values["eps1"] : 0)),
        least(static_cast<Real>(adds_eps ? 0 : update.values["eps1"])),
        eps2(static_cast<Real>(update.values["eps2"])),
        threshold(static_cast<Real>(update.values["d"])),
        rho(static_cast<Real>(relative_step(update))),
        wd(static_cast<Real>(update.values.weight_decay)),
        k(static_cast<Real>(update.values.lr * update.values.weight_decay)),
        b1(static_cast<Real>(update.values.beta1)),
        w1(static_cast<Real>(1 - update.values.beta1)) {}

  Real averaged(Real old, Real square) const { return b * old + w * (square + added); }
  // Of the mean of the squares of unscaled gradients.
  Real scaled(double mean) const {
    return static_cast<Real>(mean * (static_cast<double>(gradient.s) * gradient.s));
  }

  // The mean of a matrix's new row moments.
  Real mean_of_rows(const TensorMeans& means, int64_t matrix) const {
    const auto at = static_cast<size_t>(matrix);
    return averaged(static_cast<Real>(means.old_rows[at]), scaled(means.matrices[at]));
  }

  // `g` is scaled, and `element` is an index into the logical tensor.
  Direction direction(const TensorMeans& means, int64_t element, Real g,
                      const PerMoment<Real>& old) const {
    if (!is_factored) {
      const Real v = averaged(old[0], g * g);
      return {v, 0, g / std::max(std::sqrt(v), least)};
    }
    const Real r = averaged(old[0], scaled(means.rows[static_cast<size_t>(stack.row_of(element))]));
    const Real c =
        averaged(old[1], scaled(means.columns[static_cast<size_t>(stack.column_of(element))]));
    const Real mean = std::max(mean_of_rows(means, stack.matrix_of(element)), least);
    // The product of r and c would underflow where both are transformers' eps1.
    return {r, c, g / std::max(std::sqrt(r / mean) * std::sqrt(c), least)};
  }

  // These take the RMS of the weight and of the direction.
  Real alpha(Real weight) const { return scales ? rho * std::max(weight, eps2) : rho; }
  Real clipping(Real rms) const { return std::max(rms / threshold, Real{1}); }
  Real decay(Real weight) const { return adds_eps ? wd * alpha(weight) : k; }

  // Of a whole tensor.
  static TensorMeans measure(const Update& update, std::span<const float> grad, const float* p,
                             const PerMoment<const float*>& moments) {
    const Rule rule(update);
    TensorMeans means = rule.means_of_squares(grad, moments[0]);
    for (size_t i = 0; i < grad.size(); ++i) {
      const Real g = rule.gradient(grad[i], 0);
      const Direction next =
          rule.direction(means, static_cast<int64_t>(i), g, element_of<Real>(moments, i));
      means.weights += double{p[i]} * p[i];
      means.directions += static_cast<double>(next.d) * next.d;
      means.squares += static_cast<double>(g) * g + next.row + next.column;
    }
    for (double* sum : {&means.weights, &means.directions, &means.squares})
      *sum /= static_cast<double>(grad.size());
    return means;
  }

  static void apply(const Update& update, std::span<const float> grad, float* p,
                    const PerMoment<float*>& moments) {
    const PerMoment<const float*> before = read_only(moments);
    const TensorMeans means = measure(update, grad, p, before);
    const Rule rule(update);
    const auto weight = static_cast<Real>(std::sqrt(means.weights));
    const Real a =
        rule.alpha(weight) / rule.clipping(static_cast<Real>(std::sqrt(means.directions)));
    const Real shrink = rule.decay(weight);
    for (size_t i = 0; i < grad.size(); ++i) {
      const PerMoment<Real> old = element_of<Real>(before, i);
      const Direction next =
          rule.direction(means, static_cast<int64_t>(i), rule.gradient(grad[i], 0), old);
      Real step = a * next.d;
      moments[0][i] = next.row;
      if (moments[1] != nullptr) moments[1][i] = next.column;
      if (moments[2] != nullptr) step = moments[2][i] = rule.b1 * old[2] + rule.w1 * step;
      p[i] -= step + shrink * p[i];
    }
  }

  GradientRule<Real> gradient;
  Stack stack;
  bool is_factored;
  bool adds_eps;
  bool scales;
  Real w;
  Real b;
  Real added;
  Real least;
  Real eps2;
  Real threshold;
  Real rho;
  Real wd;
  Real k;
  Real b1;
  Real w1;

 private:
  static double weight_of_step(const Update& update) {
    return real_power(static_cast<double>(update.t), update.values["beta2_decay"]);
  }

  static double relative_step(const Update& update) {
    const Hyperparameters& h = update.values;
    const auto t = static_cast<double>(update.t);
    if (h["relative_step"] == 0) return h.lr;
    return std::min(h["warmup_init"] != 0 ? h.lr * t : h.lr, 1 / std::sqrt(t));
  }

  TensorMeans means_of_squares(std::span<const float> grad, const float* row_moment) const {
    TensorMeans means;
    means.elements = std::ssize(grad);
    if (!is_factored || grad.empty()) return means;
    means.rows.resize(static_cast<size_t>(stack.count * stack.rows));
    means.columns.resize(static_cast<size_t>(stack.count * stack.columns));
    std::vector<double> old(means.rows.size());
    const auto width = static_cast<size_t>(stack.columns);
    for (size_t row = 0; row < old.size(); ++row) {
      double* columns = &means.columns[row / static_cast<size_t>(stack.rows) * width];
      for (size_t column = 0; column < width; ++column) {
        const double g = grad[row * width + column];
        means.rows[row] += g * g;
        columns[column] += g * g;
      }
      old[row] = row_moment[row * width];
    }
    for (double& row : means.rows) row /= static_cast<double>(stack.columns);
    for (double& column : means.columns) column /= static_cast<double>(stack.rows);
    means.matrices = means_of_parts(means.rows, stack.count);
    means.old_rows = means_of_parts(old, stack.count);
    return means;
  }
};

}  // namespace optbench::reference
