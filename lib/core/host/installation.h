// Where this copy of optbench lies, so that it can be moved as a whole.
#pragma once

#include <filesystem>

namespace optbench {

// The path of optbench's shared library. Beside it are the MPI module and, in python/, the Python
// package.
std::filesystem::path library_file();

// The path of the running program, even if it was started through the tarball's dynamic loader.
std::filesystem::path program_file();

}  // namespace optbench
