// A Muon that a matrix's update may follow: the one that is declared, or a departure from it.
#pragma once

#include <optional>

#include "lib/core/newton_schulz_steps.h"
#include "lib/reference/rules/muon.h"

namespace optbench::verify {

// All that decides a matrix's singular vectors.
struct MuonInput {
  enum class Source : uint8_t { momentum, nesterov, gradient, old_momentum };

  Source source = Source::momentum;
  bool takes_stored_momentum = false;  // after it is rounded for storage
  MatrixLayout matrices = {};

  bool operator==(const MuonInput&) const = default;
};

struct MuonFormula {
  explicit MuonFormula(const reference::Update& update)
      : input{update.values.nesterov ? MuonInput::Source::nesterov : MuonInput::Source::momentum,
              false, update.matrices},
        values(update.values),
        steps(newton_schulz_steps(values)) {}

  double scale(int64_t rows, int64_t columns) const {
    return gain * (transposes_scale ? reference::muon_scale(values, columns, rows)
                                    : reference::muon_scale(values, rows, columns));
  }

  MuonInput input;
  Hyperparameters values;  // for the lr, the decay, eps and the scale rule
  std::vector<NewtonSchulzStep> steps;
  bool adds_eps = false;  // it divides by the norm plus eps, and not by the larger of the two
  bool transposes_scale = false;
  bool scales_decay = false;  // the decay is multiplied by the scale too
  double gain = 1;            // a further factor on the scale
};

}  // namespace optbench::verify
