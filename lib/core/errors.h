#pragma once

#include <stdexcept>

namespace optbench {

// Something that the caller gave is wrong. The message names it and what would be right.
class InputError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// The request is valid, but this machine cannot serve it: no GPU, too little memory, a full disk.
class ResourceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace optbench
