// Tells whether the code that a subject loaded is still the same.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace optbench::subject {

// Stamps, by the path of a file or of an installed package's folder.
using CodeStamps = std::map<std::string, std::string>;

// A hash of a file's bytes; or, for a large file and for a folder's modules and libraries, of their
// sizes and times. Empty if there is no such path.
std::string stamp_of(const std::filesystem::path& place);

}  // namespace optbench::subject
