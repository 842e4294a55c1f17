// Bash's test command, as far as it can be decided without looking at the machine.
#pragma once

#include <span>
#include <string>

#include "lib/import/shell/expansion.h"

namespace optbench::suite::shell {

struct Truth {
  bool holds = true;
  std::string doubt = {};  // its mark, where `holds` says nothing

  bool is(bool value) const { return doubt.empty() && holds == value; }
  Truth operator!() const { return {!holds, doubt}; }
};

Truth both(const Truth& first, const Truth& second);
Truth either(const Truth& first, const Truth& second);

// The pattern is as it is written, since quotes take the meaning from its wildcards.
Truth matches(const std::string& text, const std::string& raw, Expander& expander,
              Variables& variables);

// Of the words between [ and ], or [[ and ]], as they are written.
Truth test(std::span<const std::string> raw, size_t line, Expander& expander, Variables& variables);

}  // namespace optbench::suite::shell
