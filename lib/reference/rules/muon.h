#pragma once

#include <algorithm>

#include "lib/reference/newton_schulz.h"
#include "lib/reference/update_rules.h"

namespace optbench::reference {

// What an orthogonalised matrix of that shape is multiplied by, beside the lr.
inline double muon_scale(const Hyperparameters& h, int64_t rows, int64_t columns) {
  const std::string& mode = h.choice("scale_mode");
  const double aspect = static_cast<double>(rows) / static_cast<double>(columns);
  double square = aspect;
  if (mode == "spectral") square = static_cast<double>(std::max(rows, columns));
  if (mode == "shape_scaling") square = std::max(1.0, aspect);
  return h["extra_scale_factor"] * std::sqrt(square);
}

// The operator() is the part of Muon that takes one element at a time: all but the
// orthogonalisation, which `apply` adds.
template <class Real>
struct Rule<Algorithm::muon, Real> {
  struct Result {
    Real g;                   // scaled
    PerMoment<Real> moments;  // m
    Real direction;           // what is orthogonalised
    Real p;                   // after the decay alone
  };

  explicit Rule(const Update& update)
      : gradient(update, false),
        nesterov(update.values.nesterov),
        mu(static_cast<Real>(update.values.momentum)),
        w(static_cast<Real>(update.values["sums_gradients"] != 0 ? 1 : 1 - update.values.momentum)),
        k(static_cast<Real>(update.values.lr * update.values.weight_decay)) {}

  Result operator()(Real grad, Real p, const PerMoment<Real>& old) const {
    const Real g = gradient(grad, p);
    const Real m = mu * old[0] + w * g;
    const Real ahead = mu * m + w * g;
    return {g, {m}, nesterov > 0 ? ahead : m, p - k * p};
  }

  static void apply(const Update& update, std::span<const float> grad, float* p,
                    const PerMoment<float*>& moments) {
    const Rule rule(update);
    std::vector<float> directions(grad.size());
    for (size_t i = 0; i < grad.size(); ++i) {
      const Result next = rule(grad[i], p[i], {moments[0][i]});
      moments[0][i] = next.moments[0];
      directions[i] = next.direction;
      p[i] = next.p;
    }
    const Hyperparameters& h = update.values;
    const std::vector<NewtonSchulzStep> steps = newton_schulz_steps(h);
    for (const MatrixPart& part : update.matrices.parts()) {
      Matrix u{part.rows(), part.columns, {}};
      for (const int64_t start : part.row_starts)
        u.values.insert(u.values.end(), &directions[start], &directions[start] + part.columns);
      const Matrix x = orthogonalised(u, steps, h["eps"]);
      const auto size = static_cast<float>(h.lr * muon_scale(h, u.rows, u.columns));
      const float* next = x.values.data();
      for (const int64_t start : part.row_starts) {
        for (int64_t i = start; i < start + part.columns; ++i) p[i] -= size * *next++;
      }
    }
  }

  GradientRule<Real> gradient;
  Real nesterov;
  Real mu;
  Real w;
  Real k;
};

}  // namespace optbench::reference
