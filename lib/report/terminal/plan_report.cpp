#include "lib/report/terminal/plan_report.h"

#include <fmt/format.h>

#include <algorithm>

#include "lib/core/text.h"
#include "lib/report/json_report.h"
#include "lib/report/terminal/recipe_report.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::report {
namespace {

using optim::RankCost;

std::string bytes_text(size_t bytes) { return with_byte_unit(static_cast<double>(bytes)); }

std::array<std::pair<const char*, size_t>, 6> parts_of(const RankCost& cost) {
  return {{{"parameters", cost.parameters + cost.fp8_scales},
           {"gradients", cost.gradients},
           {"state", cost.state},
           {"resting", cost.resting()},
           {"scratch", cost.peak() - cost.resting()},
           {"peak", cost.peak()}}};
}

double per_parameter(const PlannedCase& planned, size_t bytes) {
  const comm::Mesh& mesh = planned.test->config.mesh;
  return static_cast<double>(bytes) * mesh.size(comm::GroupKind::mp) /
         static_cast<double>(planned.cost.elements);
}

// Each collective, on the rank that sends most in it.
std::vector<optim::Traffic> heaviest_traffic(const run::LayoutCost& cost) {
  std::vector<optim::Traffic> all;
  for (const RankCost& rank : cost.ranks) {
    for (const optim::Traffic& traffic : rank.traffic) {
      const auto known = std::ranges::find_if(all, [&](const optim::Traffic& other) {
        return other.collective == traffic.collective && other.group == traffic.group;
      });
      if (known == all.end()) {
        all.push_back(traffic);
      } else if (known->sent_bytes < traffic.sent_bytes) {
        *known = traffic;
      }
    }
  }
  return all;
}

std::string without_article(const std::string& name) {
  return name.starts_with("the ") ? name.substr(4) : name;
}

Document plan_entry(const PlannedCase& planned) {
  const run::LayoutCost& cost = planned.cost;
  const RankCost& fullest = cost.ranks[cost.fullest_rank()];
  suite::AxisValues values = planned.test->values;
  values["microbatches"] = std::to_string(planned.test->config.batching().microbatches);
  Document entry{{"id", planned.test->id},
                 {"config", config_json(values, planned.test->config)},
                 {"status", cost.fault.empty() ? "pass" : "fail"},
                 {"ownership",
                  {{"exactly_one_owner", cost.fault.empty()},
                   {"elements", cost.elements},
                   {"pieces", cost.pieces}}},
                 {"buckets", cost.buckets},
                 {"fullest_rank", cost.fullest_rank()}};
  if (!cost.fault.empty()) entry["reason"] = cost.fault;
  for (const auto& [name, bytes] : parts_of(fullest))
    entry["metrics"][fmt::format("{}_bytes", name)] = bytes;
  entry["metrics"]["bytes_per_param"] = per_parameter(planned, fullest.resting());
  for (const RankCost& rank : cost.ranks) {
    for (const auto& [name, bytes] : parts_of(rank))
      entry["ranks"][fmt::format("{}_bytes", name)].push_back(bytes);
  }
  entry["collectives"] = Document::array();
  for (const optim::Traffic& traffic : heaviest_traffic(cost)) {
    entry["collectives"].push_back({{"name", without_article(traffic.collective)},
                                    {"group", without_article(traffic.group)},
                                    {"ranks", traffic.ranks},
                                    {"buffer_bytes", traffic.buffer_bytes},
                                    {"sent_bytes", traffic.sent_bytes}});
  }
  entry["warnings"] = planned.test->warnings;
  return entry;
}

}  // namespace

std::string plan_text(const PlannedCase& planned) {
  const run::LayoutCost& cost = planned.cost;
  const comm::Mesh& mesh = planned.test->config.mesh;
  std::string text = printable(planned.test->id) + "\n";
  text += paragraph(
      "  ",
      fmt::format("{}{}, {} state; {} in {}", mesh.describe(),
                  mesh.world() > 1 ? fmt::format(" = {} ranks", with_commas(mesh.world())) : "",
                  planned.test->config.distributed.sharded ? "sharded" : "unsharded",
                  counted(cost.elements, "trained element"),
                  counted(std::ssize(planned.test->model->tensors), "tensor")));
  const auto most = parts_of(cost.ranks[cost.fullest_rank()]);
  const auto least = parts_of(*std::ranges::min_element(cost.ranks, {}, &RankCost::peak));
  text +=
      fmt::format("\n  {:<14}{:>20}{:>16}{:>14}\n", "memory",
                  fmt::format("fullest (rank {})", cost.fullest_rank()), "emptiest", "bytes/param");
  for (size_t part = 0; part < most.size(); ++part) {
    text += fmt::format("  {:<14}{:>20}{:>16}{:>14.3f}\n", most.at(part).first,
                        bytes_text(most.at(part).second), bytes_text(least.at(part).second),
                        per_parameter(planned, most.at(part).second));
  }
  const std::vector<optim::Traffic> collectives = heaviest_traffic(cost);
  if (!collectives.empty())
    text += fmt::format("\n  {:<27}{:<22}{:>7}{:>14}{:>16}\n", "in each step", "process group",
                        "ranks", "buffer", "sent by a rank");
  for (const optim::Traffic& traffic : collectives) {
    text += fmt::format("  {:<27}{:<22}{:>7}{:>14}{:>16}\n", without_article(traffic.collective),
                        without_article(traffic.group), with_commas(traffic.ranks),
                        bytes_text(traffic.buffer_bytes), bytes_text(traffic.sent_bytes));
  }
  text += "\n";
  if (const std::vector<std::string>& rest = planned.test->model->left_out; !rest.empty())
    text += paragraph(
        "  Left out: ",
        rest.front() + (rest.size() > 1 ? fmt::format(" and {} more", rest.size() - 1) : ""));
  for (const std::string& warning : planned.test->warnings)
    text += paragraph("  Warning: ", warning);
  if (!cost.fault.empty())
    return text + paragraph("  FAIL: ", cost.fault) +
           paragraph("  next: ", "this is a fault in optbench's own layout; report this command.");
  return text +
         paragraph(
             "  ",
             fmt::format(
                 "Every element has exactly one owner: {} tile the tensors with no gap or overlap.",
                 counted(cost.pieces, "piece")));
}

std::string plan_legend() {
  return "\n" +
         paragraph("",
                   "state: masters and moments. resting: the three above it, held between steps. "
                   "scratch: a step's own buffers. Activations are not counted. bytes/param: the "
                   "fullest rank's, over its share of "
                   "the model. Process groups have Megatron's names, such as dp_cp for the dp x cp "
                   "ranks.");
}

std::string plan_json(const suite::Selection& selection, const std::vector<PlannedCase>& plans) {
  Document report{{"format", "optbench-plan"},
                  {"version", 1},
                  {"dropped", dropped_json(selection)},
                  {"cases", Document::array()}};
  add_recipe(selection, report);
  for (const PlannedCase& planned : plans) report["cases"].push_back(plan_entry(planned));
  return report_text(report);
}

}  // namespace optbench::report
