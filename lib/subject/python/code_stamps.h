// Tells whether the code that a subject loaded is still the same.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace optbench::subject {

// The stamp_of each loaded file, or installed package's folder, by its path.
using CodeStamps = std::map<std::string, std::string>;

// A hash of a file's bytes. For a large file, or a folder's modules and libraries, the hash covers
// only sizes and modification times. Empty if the path does not exist.
std::string stamp_of(const std::filesystem::path& place);

}  // namespace optbench::subject
