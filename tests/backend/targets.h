// The back ends that the conformance tests run on. Each test program links its own list.
#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "lib/backend/backend.h"

namespace optbench::test {

struct Target {
  std::string name;
  // Null if this machine lacks it.
  std::function<std::shared_ptr<backend::Backend>()> make;

  friend std::ostream& operator<<(std::ostream& out, const Target& target) {
    return out << target.name;
  }
};

std::vector<Target> targets();

}  // namespace optbench::test
