#pragma once

#include <stdexcept>
#include <string>

namespace optbench {

// The caller's input is wrong. The message names the bad value and says what would be right.
class InputError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// The request is valid, but this machine cannot serve it: no GPU, too little memory, a full disk.
class ResourceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The message of the ResourceError that `attempt` throws; empty if it throws none.
template <class Attempt>
std::string resource_problem(Attempt attempt) {
  try {
    attempt();
  } catch (const ResourceError& error) {
    return error.what();
  }
  return "";
}

}  // namespace optbench
