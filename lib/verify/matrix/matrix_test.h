// Holds the change of a tensor's weights to a Muon formula, matrix by matrix. matrix_test.cpp
// describes the tests, and docs/reference/evidence.md has their error rates.
#pragma once

#include <algorithm>
#include <vector>

#include "lib/verify/lost_updates.h"
#include "lib/verify/matrix/formula.h"
#include "lib/verify/matrix/matrix_step.h"

namespace optbench::verify {

// Each is a test's statistic over its limit, and so passes up to 1.
struct MatrixFit {
  double band = 0;      // the update's singular values
  double symmetry = 0;  // its singular vectors
  double size = 0;      // its norm, which includes the directions that are too small for those two
  double decay = 0;

  double worst() const { return std::max({band, symmetry, size, decay}); }
  bool passes() const { return worst() <= 1; }
};

// A step, seen along the singular vectors of one input. Making one costs a decomposition and an
// iteration of each matrix. It may then be asked of any formula with that input, at little cost.
class MatrixTest {
 public:
  // Rounding errors are taken to be as large as those of `formula`. The step must outlive this.
  MatrixTest(const MatrixStep& step, const MuonFormula& formula);
  MatrixTest(MatrixTest&& other) noexcept;
  MatrixTest& operator=(MatrixTest&& other) noexcept;
  ~MatrixTest();

  MatrixFit fit(const MuonFormula& formula) const;
  // The least-squares estimates of the formula's `gain`, and of the weight decay.
  double fitted_gain(const MuonFormula& formula) const;
  double fitted_decay(const MuonFormula& formula) const;

  UpdateSizes update_sizes() const;  // of an honest optimizer with these weights
  // The smallest norm of an input that is not all zeros; infinite if there is none.
  double least_norm() const;

 private:
  class Part;
  std::vector<Part> parts_;
};

}  // namespace optbench::verify
