#pragma once

#include <string>

#include "lib/core/errors.h"

namespace optbench::test {

// The message with which `action` is refused.
template <class Error = InputError, class Action>
std::string refusal(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(it was accepted)";
}

}  // namespace optbench::test
