// What the report of a run and that of a plan both say of their cases.
#pragma once

#include "lib/core/io/json.h"
#include "lib/core/text.h"
#include "lib/report/document.h"
#include "lib/suite/selection.h"

namespace optbench::report {

inline Document config_json(const suite::AxisValues& values, const suite::CaseConfig& typed) {
  Document config = Document::object();
  for (const suite::Axis& axis : suite::axes()) {
    if (!axis.sets.empty()) continue;
    const std::string& value = values.at(axis.name);
    const bool literal = axis.domain.type == suite::ValueType::boolean ||
                         (axis.domain.type == suite::ValueType::number && parse_real(value));
    config[axis.name] = literal ? Document::parse(value) : Document(value);
  }
  config["world"] = typed.mesh.world();
  return config;
}

inline Document dropped_json(const suite::Selection& selection) {
  auto dropped = Document::array();
  for (const auto& [reason, count] : selection.dropped)
    dropped.push_back({{"reason", reason}, {"count", count}});
  return dropped;
}

}  // namespace optbench::report
