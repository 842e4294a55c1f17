#include "lib/report/timeline.h"

#include <algorithm>
#include <set>
#include <utility>

namespace optbench::report {
namespace {

using subject::LoggedStep;
using Curve = std::vector<std::pair<int64_t, double>>;  // steps, ascending, and their values

// A chart is some 500 pixels wide.
constexpr int64_t kMostSpans = 200;

// Cuts a job's steps into spans of equal length.
struct Spans {
  int64_t first_step;
  int64_t length;

  int64_t of(int64_t step) const { return (step - first_step) / length; }
};

// Of each span, it keeps the lowest and highest values, one that is not finite, and the last. So
// no spike or dip is lost, and a line through the points goes on at the right height.
Curve thinned(const Curve& curve, const Spans& spans) {
  std::set<size_t> kept{0};
  for (size_t begin = 0, end = 0; begin < curve.size(); begin = end) {
    size_t lowest = begin;
    size_t highest = begin;
    std::optional<size_t> non_finite;
    for (; end < curve.size() && spans.of(curve[end].first) == spans.of(curve[begin].first);
         ++end) {
      const double value = curve[end].second;
      if (!std::isfinite(value)) {
        non_finite = non_finite.value_or(end);
        continue;
      }
      if (!std::isfinite(curve[lowest].second)) lowest = highest = end;
      if (value < curve[lowest].second) lowest = end;
      if (value > curve[highest].second) highest = end;
    }
    kept.insert({lowest, highest, non_finite.value_or(end - 1), end - 1});
  }
  Curve points;
  for (const size_t index : kept) {
    // A level stretch needs only its two ends.
    const auto is_level = [&](size_t back) {
      return points[points.size() - back].second == curve[index].second;
    };
    if (points.size() >= 2 && is_level(1) && is_level(2)) points.pop_back();
    points.push_back(curve[index]);
  }
  return points;
}

Document curve_json(const Curve& curve, const Spans& spans) {
  Document result{{"steps", Document::array()}, {"values", Document::array()}};
  for (const auto& [step, value] : thinned(curve, spans)) {
    result["steps"].push_back(step);
    result["values"].push_back(number(value));
  }
  return result;
}

// Groups that have the same lr at every step share one curve.
Document lr_json(const std::vector<const LoggedStep*>& steps, const Spans& spans) {
  std::vector<Curve> curves;
  for (const LoggedStep* step : steps) {
    curves.resize(std::max(curves.size(), step->lr.size()));
    for (size_t group = 0; group < step->lr.size(); ++group)
      curves[group].emplace_back(step->step, step->lr[group]);
  }
  Document list = Document::array();
  for (size_t group = 0; group < curves.size(); ++group) {
    const auto begin = curves.begin();
    if (std::count(begin, begin + static_cast<ptrdiff_t>(group), curves[group]) > 0) continue;
    Document entry{{"groups", Document::array({group})}};
    for (size_t other = group + 1; other < curves.size(); ++other) {
      if (curves[other] == curves[group]) entry["groups"].push_back(other);
    }
    entry.update(curve_json(curves[group], spans));
    list.push_back(std::move(entry));
  }
  return list;
}

Document skips_json(const std::vector<const LoggedStep*>& steps, const Spans& spans) {
  Document list = Document::array();
  int64_t span = -1;
  int64_t count = 0;
  for (const LoggedStep* step : steps) {
    if (!step->skipped) continue;
    if (std::exchange(span, spans.of(step->step)) != spans.of(step->step)) {
      list.push_back({{"first_step", step->step}});
      count = 0;
    }
    list.back()["last_step"] = step->step;
    list.back()["count"] = ++count;
  }
  return list;
}

// Each launch after the first, and each load; at most one for each span.
Document restarts_json(const subject::JobHistory& history, const Spans& spans) {
  std::set<int64_t> steps;
  for (const subject::Launch* launch : history.launches()) steps.insert(launch->first_step);
  steps.erase(steps.begin());
  for (const subject::Restart& restart : history.restarts) steps.insert(restart.now.step + 1);
  Document list = Document::array();
  for (const int64_t step : steps) {
    if (list.empty() || spans.of(list.back().get<int64_t>()) != spans.of(step))
      list.push_back(step);
  }
  return list;
}

}  // namespace

Document timeline_json(const subject::Trace& trace, const verify::Findings& findings) {
  std::vector<const LoggedStep*> steps;
  Curve scales;
  for (const subject::Launch* launch : trace.history().launches()) {
    for (const LoggedStep& step : launch->steps) {
      if (!steps.empty() && step.step <= steps.back()->step) continue;
      steps.push_back(&step);
      scales.emplace_back(step.step, step.loss_scale);
    }
  }
  if (steps.empty()) return {};
  const Spans spans{steps.front()->step,
                    (steps.back()->step - steps.front()->step) / kMostSpans + 1};
  Document timeline{{"first_step", steps.front()->step},
                    {"last_step", steps.back()->step},
                    {"span", spans.length},
                    {"lr", lr_json(steps, spans)}};
  if (std::ranges::any_of(scales, [](const auto& point) { return point.second != 1; }))
    timeline["loss_scale"] = curve_json(scales, spans);
  if (!findings.grad_norms.empty()) timeline["grad_norm"] = curve_json(findings.grad_norms, spans);
  timeline["skips"] = skips_json(steps, spans);
  timeline["restarts"] = restarts_json(trace.history(), spans);
  return timeline;
}

}  // namespace optbench::report
