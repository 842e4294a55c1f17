#include "lib/verify/job_faults.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "lib/core/text.h"

namespace optbench::verify {
namespace {

constexpr size_t kMostTensorsInFlag = 4;

// A name that a shell, or the flag's own syntax, would take apart is not offered.
bool is_plain_name(const std::string& name) {
  return std::all_of(name.begin(), name.end(), [](char letter) {
    return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '.' ||
           letter == '_' || letter == '-';
  });
}

}  // namespace

std::string tensors_in_words(const std::vector<std::string>& names) {
  if (names.size() <= 2) return fmt::format("{}", fmt::join(names, " and "));
  return fmt::format("{} and {}", names.front(), counted(std::ssize(names) - 1, "other tensor"));
}

std::string how_to_allow(Allowable kind, const std::vector<std::string>& tensors) {
  const bool names_them = !is_of_whole_job(kind) && !tensors.empty() &&
                          tensors.size() <= kMostTensorsInFlag &&
                          std::all_of(tensors.begin(), tensors.end(), &is_plain_name);
  return fmt::format("; if that is meant, pass --allow {}{}", name_of(kind),
                     names_them ? fmt::format(":{}", fmt::join(tensors, ",")) : "");
}

bool JobFaults::excuses(Allowable kind, const std::string& tensor) {
  if (!allowances_.covers(kind, tensor)) return false;
  add_once(tensor, allowed_[kind]);
  return true;
}

void JobFaults::add(JobFault fault) {
  if (fault.kind && excuses(*fault.kind, fault.place.tensor)) return;
  const auto found = std::find_if(faults_.begin(), faults_.end(), [&](const Alike& other) {
    return other.first.reason == fault.reason && other.first.kind == fault.kind;
  });
  const bool is_new = found == faults_.end();
  Alike& alike = is_new ? faults_.emplace_back() : *found;
  add_once(fault.place.tensor, alike.tensors);
  if (is_new || fault.place.step < alike.first.place.step) alike.first = std::move(fault);
}

std::string JobFaults::Alike::cause() const {
  std::string words = first.cause;
  std::vector<std::string> others = tensors;
  std::erase(others, first.place.tensor);
  if (!others.empty()) words += "; likewise " + tensors_in_words(others);
  return first.kind ? words + how_to_allow(*first.kind, tensors) : words;
}

void JobFaults::add_to(Findings& findings) const {
  std::vector<Alike> faults = faults_;
  std::ranges::stable_sort(faults, {}, [](const Alike& alike) { return alike.first.place.step; });
  for (const Alike& alike : faults) {
    const JobFault& fault = alike.first;
    CheckResult* check = findings.find(fault.check);
    if (check == nullptr) check = &findings.checks.emplace_back();
    if (check->status == Status::fail) {
      check->other_faults.push_back(fmt::format("{}: {}", fault.reason, alike.cause()));
      continue;
    }
    const Failure& place = fault.place;
    const double value = place.bound ? std::fabs(place.actual - place.expected) / *place.bound : 1;
    *check = judge(fault.check, value, place.bound ? 1 : 0, check->compared + 1);
    check->reason = fault.reason;
    check->cause = alike.cause();
    check->failure = place;
  }
  for (const auto& [kind, tensors] : allowed_)
    findings.allowed.push_back(fmt::format("{}{}{}", name_of(kind), tensors.empty() ? "" : ": ",
                                           tensors_in_words(tensors)));
}

}  // namespace optbench::verify
