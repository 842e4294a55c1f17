#include "lib/report/terminal/case_table.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "lib/core/text.h"
#include "lib/report/terminal/text_layout.h"
#include "lib/report/terminal/timing_text.h"

namespace optbench::report {
namespace {

using verify::Status;

constexpr size_t kWidestValue = 24;
constexpr size_t kNumberWidth = 4;
constexpr size_t kStatusWidth = 7;
constexpr size_t kTimeWidth = 6;

std::string as_line(const std::string& text) {
  return text.substr(0, text.find_last_not_of(' ') + 1) + "\n";
}

std::string shown_value(const suite::Case& test, const suite::Axis& axis) {
  const int microbatches = test.config.batching().microbatches;
  if (axis.name == "microbatches" && microbatches > 1) return std::to_string(microbatches);
  return axis.name == "steps" ? std::to_string(test.steps) : test.values.at(axis.name);
}

std::span<const suite::Case> first_suite_of(std::span<const suite::Case> cases) {
  const auto is_of_another = [&](const suite::Case& test) {
    return test.suite != cases.front().suite;
  };
  return {cases.begin(), std::ranges::find_if(cases, is_of_another)};
}

}  // namespace

std::string check_text(const run::CaseResult& result, std::string_view name) {
  using Shows = verify::CheckColumn::Shows;
  const verify::CheckResult* check = result.findings.find(name);
  if (check == nullptr) return "-";
  const Shows shows = verify::check_named(name).column.shows;
  if (check->status == Status::skip)
    return shows == Shows::number && check->compared > 0 ? fmt::format("{:.1e}?", check->value)
                                                         : "-";
  const bool within = check->value <= check->limit;
  if (check->kind == "bitwise") {
    const bool is_like_one_rank = name != "topology" || !result.findings.differs_from_one_rank;
    return within ? (is_like_one_rank ? "equal" : "ok") : "diff!";
  }
  if (shows == Shows::verdict) return within ? "ok" : "off!";
  if (shows == Shows::excess)
    return within ? "ok"
                  : fmt::format(fmt::runtime(check->value < 100 ? "{:.2f}!" : "{:.0e}!"),
                                check->value);
  if (check->value == 0) return "0";
  const std::string mark = within ? "" : "!";
  return shows == Shows::percentage ? fmt::format("{:.1f}%{}", 100 * check->value, mark)
                                    : fmt::format("{:.1e}{}", check->value, mark);
}

std::string checks_in_words(const run::CaseResult& result) {
  std::vector<std::string> words;
  for (const verify::CheckResult& check : result.findings.checks) {
    // The last lines say what was not checked, and why.
    if (check.status == Status::skip) continue;
    words.push_back(fmt::format("{} {}", verify::check_named(check.name).meaning,
                                check.has_failed() ? "FAILED" : "ok"));
  }
  return fmt::format("{}", fmt::join(words, ", "));
}

std::string status_text(Status status, bool colour) {
  constexpr std::array kWords{"pass", "FAIL", "xfail", "skip", "ERROR"};
  constexpr std::array kColours{32, 31, 33, 33, 31};
  const auto index = static_cast<size_t>(status);
  const std::string text = cell(kWords.at(index), kStatusWidth);
  return colour ? fmt::format("\x1b[{}m{}\x1b[0m", kColours.at(index), text) : text;
}

std::string cell_text(const run::CaseResult& result, std::string_view column) {
  return (result.test->is_timed ? timing_cell : check_text)(result, column);
}

CaseTable::CaseTable(std::span<const suite::Case> cases) : cases_(first_suite_of(cases)) {
  const bool is_timed = cases.front().is_timed;
  if (is_timed) checks_.assign(kTimingColumns.begin(), kTimingColumns.end());
  for (const verify::CheckSpec& spec : verify::check_table()) {
    const auto runs_it = [&](const suite::Case& test) { return test.config.runs(spec.name); };
    if (!is_timed && spec.is_selectable() && std::ranges::any_of(cases_, runs_it))
      checks_.push_back({spec.name, spec.column.head, spec.column.width, spec.column.legend});
  }
  fixed_width_ = kNumberWidth + 1 + kStatusWidth + (is_timed ? 0 : kTimeWidth);
  for (const CheckColumn& column : checks_) fixed_width_ += column.width + 1;
  size_t total = fixed_width_;
  for (const suite::Axis& axis : suite::axes()) {
    if (!axis.sets.empty()) continue;
    Column column{&axis, axis.label.size()};
    std::map<std::string, size_t> uses;
    column.usual = axis.fallback;
    for (const suite::Case& test : cases_) {
      const std::string value = shown_value(test, axis);
      if (3 * ++uses[value] > 2 * cases_.size()) column.usual = value;
      column.width = std::max(column.width, std::min(value.size(), kWidestValue));
    }
    if (uses.size() == 1) continue;
    columns_.push_back(column);
    total += column.width + 1;
  }
  fits_ = total <= kPageWidth;
}

std::vector<const suite::Axis*> CaseTable::varying_axes() const {
  std::vector<const suite::Axis*> axes(columns_.size());
  std::ranges::transform(columns_, axes.begin(), &Column::axis);
  return axes;
}

std::string CaseTable::heading() const {
  const suite::Case& first = cases_.front();
  std::vector<std::string> shared{counted(std::ssize(cases_), "case")};
  for (const suite::Axis& axis : suite::axes()) {
    if (!axis.sets.empty() || std::ranges::count(columns_, &axis, &Column::axis) > 0) continue;
    const std::string value = shown_value(first, axis);
    if (value != axis.fallback || axis.name == "model")
      shared.push_back(fmt::format("{}={}", axis.name, value));
  }
  std::string lead = "unless noted ";
  for (const Column& column : columns_) {
    if (!fits_ && column.usual != column.axis->fallback)
      shared.push_back(
          fmt::format("{}{}={}", std::exchange(lead, ""), column.axis->name, column.usual));
  }
  const auto same_model = [&](const suite::Case& test) { return test.model == first.model; };
  if (std::ranges::all_of(cases_, same_model)) {
    const workload::Model& model = *first.model;
    shared.push_back(fmt::format("{} in {}", counted(model.elements(), "element"),
                                 counted(std::ssize(model.tensors), "tensor")));
    if (!model.left_out.empty())
      shared.push_back(counted(std::ssize(model.left_out), "buffer") + " left out");
  }
  std::string text = paragraph("", fmt::format("{}: {}", first.suite, fmt::join(shared, ", ")));
  text += fmt::format("{:>{}} {}", "#", kNumberWidth, cell("status", kStatusWidth));
  for (const Column& column : columns_)
    text += fits_ ? cell(column.axis->label, column.width) + " " : "";
  for (const CheckColumn& column : checks_) text += cell(column.head, column.width) + " ";
  if (!first.is_timed) text += fmt::format("{:>{}}", "time", kTimeWidth);
  return fits_ ? as_line(text) : text + "  case\n";
}

std::string CaseTable::row(size_t number, const run::CaseResult& result, bool colour) const {
  std::string text =
      fmt::format("{:>{}} {}", number, kNumberWidth, status_text(result.status, colour));
  std::vector<std::string> settings;
  for (const Column& column : columns_) {
    const std::string value = shown_value(*result.test, *column.axis);
    if (fits_) text += cell(value, column.width) + " ";
    if (value != column.usual) {
      settings.push_back(fmt::format("{}={}", column.axis->label,
                                     cell(value, std::min(value.size(), kWidestValue))));
    }
  }
  for (const CheckColumn& column : checks_)
    text += cell(cell_text(result, column.name), column.width) + " ";
  if (!result.test->is_timed)
    text +=
        fmt::format("{:>{}.{}f}s", result.seconds, kTimeWidth - 1, result.seconds < 100 ? 1 : 0);
  if (fits_) return as_line(text);
  const std::string words =
      settings.empty() ? "as in the heading" : fmt::format("{}", fmt::join(settings, " "));
  return text + paragraph(std::string(fixed_width_ + 2, ' '), words).substr(fixed_width_);
}

}  // namespace optbench::report
