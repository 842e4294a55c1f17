#include "lib/report/gate/case_matching.h"

#include <algorithm>
#include <map>

#include "lib/core/text.h"

namespace optbench::report {

using run::CaseResult;

std::string without_device(const std::string& id) {
  const size_t slash = std::min(id.find('/'), id.size());
  std::string kept = id.substr(0, slash);
  for (const std::string& part : split(id.substr(std::min(slash + 1, id.size())), ',')) {
    if (!part.empty() && !part.starts_with("backend=") && !part.starts_with("isa=") &&
        !part.starts_with("threads="))
      kept += "," + part;
  }
  return kept;
}

std::vector<const CaseResult*> partners_of(const SavedReport& baseline, const SavedReport& fresh) {
  std::map<std::string, const CaseResult*> unclaimed;
  for (const CaseResult& result : fresh.results()) unclaimed[result.test->id] = &result;
  std::vector<const CaseResult*> partners;
  std::map<std::string, std::vector<size_t>> lonely;
  for (const CaseResult& result : baseline.results()) {
    const auto same = unclaimed.extract(result.test->id);
    if (same.empty()) lonely[without_device(result.test->id)].push_back(partners.size());
    partners.push_back(same.empty() ? nullptr : same.mapped());
  }
  std::map<std::string, std::vector<const CaseResult*>> alike;
  for (const auto& [id, result] : unclaimed) alike[without_device(id)].push_back(result);
  for (const auto& [key, indices] : lonely) {
    if (indices.size() == 1 && alike[key].size() == 1)
      partners[indices.front()] = alike[key].front();
  }
  return partners;
}

std::set<std::string> others_of(const SavedReport& report) {
  std::set<std::string> ids;
  if (!report.shard()) return ids;
  for (const std::string& id : report.shard()->others) ids.insert(without_device(id));
  return ids;
}

}  // namespace optbench::report
