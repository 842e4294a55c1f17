#pragma once

#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstdlib>
#include <string>

namespace optbench::test {

// Runs a RapidCheck property from a fixed seed, unless RC_PARAMS names another.
template <class Property>
void check_property(int trials, Property property) {
  rc::detail::TestParams params = rc::detail::configuration().testParams;
  if (std::getenv("RC_PARAMS") == nullptr) {
    params.seed = 20261225;
    params.maxSuccess = trials;
  }
  const rc::detail::TestResult result =
      rc::detail::checkTestable(property, rc::detail::TestMetadata{}, params);
  if (result.is<rc::detail::SuccessResult>()) return;
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  ADD_FAILURE() << message.str();
}

// Uniform over [least, most] at every size.
inline int pick_int(int least, int most) {
  return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(least, most + 1));
}

inline std::string pick(const std::vector<std::string>& choices) {
  return choices[static_cast<size_t>(pick_int(0, static_cast<int>(choices.size()) - 1))];
}

}  // namespace optbench::test
