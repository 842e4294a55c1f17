#pragma once

#include <algorithm>

#include "lib/reference/norm.h"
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
    return {r, c, factored(g, r, c, mean_of_rows(means, stack.matrix_of(element)))};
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

  // Each sum of squares is exact, and its root is rounded once, as the gradient norm's is.
  static void apply(const Update& update, std::span<const float> grad, float* p,
                    const PerMoment<float*>& moments) {
    const Rule rule(update);
    std::vector<float> d(grad.size());
    const auto area = static_cast<size_t>(rule.stack.rows * rule.stack.columns);
    for (size_t at = 0; at < grad.size(); at += area) {
      if (rule.is_factored) {
        rule.advance_matrix(grad.subspan(at, area), moments[0] + at, moments[1] + at, &d[at]);
        continue;
      }
      const Direction next = rule.direction({}, 0, rule.gradient(grad[at], 0), {moments[0][at]});
      moments[0][at] = next.row;
      d[at] = next.d;
    }
    const auto rms = [](std::span<const float> values) {
      return static_cast<Real>(norm(values) / std::sqrt(static_cast<double>(values.size())));
    };
    const Real weight = rms({p, grad.size()});
    const Real a = rule.alpha(weight) / rule.clipping(rms(d));
    const Real shrink = rule.decay(weight);
    for (size_t i = 0; i < grad.size(); ++i) {
      Real step = a * d[i];
      if (moments[2] != nullptr) step = moments[2][i] = rule.b1 * moments[2][i] + rule.w1 * step;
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
  static double norm(std::span<const float> values) {
    SumOfSquares sum;
    sum.add(values);
    return gradient_norm(sum, 1);
  }

  Real next_moment(Real old, std::span<const float> line) const {
    const double scaled_norm = norm(line) * gradient.s;
    return averaged(
        old, static_cast<Real>(scaled_norm * scaled_norm / static_cast<double>(line.size())));
  }

  // The moments have a value for each weight, which is that of its row or its column.
  void advance_matrix(std::span<const float> grad, float* rows, float* columns, float* d) const {
    const auto height = static_cast<size_t>(stack.rows);
    const auto width = static_cast<size_t>(stack.columns);
    double sum = 0;
    for (size_t row = 0; row < height; ++row) {
      const Real r = next_moment(rows[row * width], grad.subspan(row * width, width));
      std::fill_n(rows + row * width, width, r);
      sum += r;
    }
    std::vector<float> line(height);
    for (size_t column = 0; column < width; ++column) {
      for (size_t row = 0; row < height; ++row) line[row] = grad[row * width + column];
      columns[column] = next_moment(columns[column], line);
    }
    const auto mean = static_cast<Real>(sum / static_cast<double>(height));
    for (size_t i = 0; i < grad.size(); ++i) {
      if (i >= width) columns[i] = columns[i - width];
      d[i] = factored(gradient(grad[i], 0), rows[i], columns[i], mean);
    }
  }

  // The product of r and c would underflow where both are transformers' eps1.
  Real factored(Real g, Real r, Real c, Real mean) const {
    return g / std::max(std::sqrt(r / std::max(mean, least)) * std::sqrt(c), least);
  }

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
