#pragma once

#include <string>
#include <vector>

#include "lib/core/host/installation.h"

namespace optbench::subject {

// The command by which the interpreter `python` runs `code`. It finds the optbench package that
// came with this program, and no module in the current folder.
inline std::vector<std::string> package_command(const std::string& python,
                                                const std::string& code) {
  return {python, "-B", "-c", "import sys\nsys.path[0] = sys.argv[1]\n" + code,
          library_file().parent_path() / "python"};
}

}  // namespace optbench::subject
