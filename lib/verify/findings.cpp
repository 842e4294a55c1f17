#include "lib/verify/findings.h"

#include <array>
#include <utility>

#include "lib/verify/check_table.h"

namespace optbench::verify {

std::string_view name_of(Status status) {
  constexpr std::array kNames{"pass", "fail", "xfail", "skip", "error"};
  return kNames.at(static_cast<size_t>(status));
}

CheckResult judge(std::string name, double value, double limit, int64_t compared) {
  std::string kind(check_named(name).kind);
  CheckResult result{
      std::move(name), std::move(kind), Status::fail, value, limit, compared, {}, {}, {}};
  if (value <= limit) result.status = compared > 0 ? Status::pass : Status::skip;
  if (result.status == Status::skip) result.reason = "there was nothing to compare";
  return result;
}

}  // namespace optbench::verify
