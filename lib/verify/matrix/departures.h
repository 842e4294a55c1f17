// The ways in which Muons are known to differ from what they declare. They name the cause of a
// failure; and on a pass, one that the step does not rule out is reported as not checked.
#pragma once

#include <functional>
#include <string>

#include "lib/verify/matrix/formula.h"
#include "lib/verify/matrix/matrix_step.h"

namespace optbench::verify {

struct Departure {
  std::string words;
  // What a pass leaves open unless this is ruled out. Empty if the departure only names causes.
  std::string_view aspect;
  // Gives false where the departure does not apply to a tensor, or changes nothing.
  std::function<bool(const MatrixStep&, MuonFormula&)> change;
  bool has_own_scale = false;  // whoever makes it is likely to get another scale too
};

// Unless departures in this aspect are ruled out, the update has not been judged at all.
inline constexpr std::string_view kSizeAspect = "size";
inline constexpr std::string_view kScaleAspect = "scale rule";

// In the order to try them. They depend only on the settings other than the lr.
std::vector<Departure> departures_from(const Hyperparameters& declared);

// As "Moonlight's Muon (Nesterov, 5 simple iterations, scaled by 0.2 sqrt(max(R, C)))".
std::string variant_in_words(const Hyperparameters& muon);

}  // namespace optbench::verify
