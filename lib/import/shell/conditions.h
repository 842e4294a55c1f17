// Bash's test command, as far as it can be decided without looking at the machine.
#pragma once

#include <span>
#include <string>

#include "lib/import/shell/expansion.h"

namespace optbench::importer::shell {

// The result of a test: true, false, or unknown.
struct Truth {
  bool holds = true;
  std::string unknown_mark = {};  // if this is not empty, `holds` means nothing

  bool is(bool value) const { return unknown_mark.empty() && holds == value; }
  Truth operator!() const { return {!holds, unknown_mark}; }
};

Truth both(const Truth& first, const Truth& second);
Truth either(const Truth& first, const Truth& second);

// Whether `text` matches a pattern. `raw` is the pattern with its quotes, which disable wildcards.
Truth matches(const std::string& text, const std::string& raw, Expander& expander,
              Variables& variables);

// Evaluates the words between [ and ], or [[ and ]]. They are `raw`: not yet expanded.
Truth test(std::span<const std::string> raw, size_t line, Expander& expander, Variables& variables);

}  // namespace optbench::importer::shell
