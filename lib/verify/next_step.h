// What to do about a check that has failed. It needs only the check's name and the cause's text, so
// a stored report of any release gets the same advice as a new result.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace optbench::verify {

// What a case looked at.
enum class Examined : uint8_t { run, trace, checkpoint };

struct NextStep {
  std::string remedy;  // empty only for a check that this version lacks
  // The flag that declares the behaviour to be meant, as "--allow new-lr". Empty if none can.
  std::string declaration = {};

  bool operator==(const NextStep&) const = default;
};

// The remedy is the check table's, unless the cause's kind of --allow tells more exactly where in
// the job to look.
NextStep next_step(std::string_view check, std::string_view cause, Examined examined);

// The cause without its "; if that is meant, pass --allow ...", which is the next step's to say.
std::string without_declaration(std::string_view cause);

}  // namespace optbench::verify
