#pragma once

#include <fstream>
#include <string>

#include "lib/core/temporary_folder.h"

namespace optbench::test {

class TempFolder : public TemporaryFolder {
 public:
  std::filesystem::path write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((path() / name).parent_path());
    std::ofstream(path() / name, std::ios::binary) << content;
    return path() / name;
  }
};

}  // namespace optbench::test
