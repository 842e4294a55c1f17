#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <pugixml.hpp>
#include <sstream>

#include "lib/core/text.h"
#include "lib/report/export/escapes.h"
#include "lib/report/export/exports.h"
#include "lib/report/terminal/failure_text.h"
#include "lib/report/terminal/next_text.h"

namespace optbench::report {
namespace {

using verify::Status;

struct JunitCase {
  std::string name;
  std::string element;  // failure, error, skipped or nothing
  std::string message;
  std::string body = {};
  std::string output = {};
  double seconds = 0;
};

// Line by line, since xml_characters would turn a line break into "\x0a".
void set_lines(pugi::xml_node element, const std::string& text) {
  std::vector<std::string> lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(xml_characters(line) + "\n");
  element.text() = fmt::format("{}", fmt::join(lines, "")).c_str();
}

void set_attribute(pugi::xml_node element, const char* name, std::string_view text) {
  element.append_attribute(name) = xml_characters(text).c_str();
}

JunitCase junit_case(const run::CaseResult& result) {
  constexpr std::array kElements{"", "failure", "", "skipped", "error"};
  JunitCase test{result.test->id, kElements.at(static_cast<size_t>(result.status)), result.reason};
  test.seconds = result.seconds;
  test.body = failure_details(result) + next_text(result) + repro_text(result);
  if (result.status == Status::xfail)
    test.output = "expected failure: " + printable(result.reason) + "\n";
  for (const std::string& warning : result.findings.warnings)
    test.output += "warning: " + printable(warning) + "\n";
  return test;
}

// What fails a run without failing a case.
std::vector<JunitCase> verdicts_of(const SavedReport& report) {
  std::vector<JunitCase> tests;
  if (!report.gap().empty())
    tests.push_back({"the report is complete", "error", report.gap(), report.gap()});
  const Document& comparison = member(report.document(), "comparison");
  for (const Document& found : member(comparison, "differences")) {
    if (found.at("verdict") == "note") continue;
    const std::string text = text_in(found, "text");
    tests.push_back(
        {fmt::format("{} of {} ({})", text_in(found, "topic"),
                     found.at("id").is_null() ? "the run" : text_in(found, "id"), tests.size() + 1),
         found.at("verdict") == "regression" ? "failure" : "error", text,
         printable(text) + "\nrepro: " + printable(text_in(found, "repro"))});
  }
  const auto is_red = [](const run::CaseResult& result) {
    return result.status == Status::fail || result.status == Status::error;
  };
  if (tests.empty() && member(report.document(), "exit_status") != 0 &&
      std::ranges::none_of(report.results(), is_red))
    tests.push_back({"the run has a verdict", "error",
                     "no case was judged, or --strict met a warning or a skip"});
  return tests;
}

void set_totals(pugi::xml_node element, const std::vector<JunitCase>& tests) {
  const auto count = [&](const char* outcome) {
    return std::ranges::count(tests, outcome, &JunitCase::element);
  };
  double seconds = 0;
  for (const JunitCase& test : tests) seconds += test.seconds;
  element.append_attribute("tests") = tests.size();
  element.append_attribute("failures") = count("failure");
  element.append_attribute("errors") = count("error");
  element.append_attribute("skipped") = count("skipped");
  set_attribute(element, "time", fmt::format("{:.3f}", seconds));
}

void fill_suite(pugi::xml_node suite, const std::string& name,
                const std::vector<JunitCase>& tests) {
  // Jenkins splits a class's name at its last dot.
  std::string class_name = name;
  std::ranges::replace(class_name, '.', '_');
  set_attribute(suite, "name", name);
  set_totals(suite, tests);
  for (const JunitCase& test : tests) {
    pugi::xml_node element = suite.append_child("testcase");
    set_attribute(element, "classname", "optbench." + class_name);
    set_attribute(element, "name", test.name);
    set_attribute(element, "time", fmt::format("{:.3f}", test.seconds));
    if (!test.element.empty()) {
      const pugi::xml_node outcome = element.append_child(test.element.c_str());
      set_attribute(outcome, "message", test.message);
      set_lines(outcome, test.body);
    }
    if (!test.output.empty()) set_lines(element.append_child("system-out"), test.output);
  }
}

}  // namespace

std::string junit_xml(const SavedReport& report) {
  nlohmann::ordered_map<std::string, std::vector<JunitCase>> suites;
  for (const run::CaseResult& result : report.results())
    suites[result.test->suite].push_back(junit_case(result));
  if (std::vector<JunitCase> verdicts = verdicts_of(report); !verdicts.empty())
    suites.emplace_back("gate", std::move(verdicts));
  std::vector<JunitCase> all;
  pugi::xml_document document;
  pugi::xml_node root = document.append_child("testsuites");
  for (const auto& [name, tests] : suites) {
    all.insert(all.end(), tests.begin(), tests.end());
    fill_suite(root.append_child("testsuite"), name, tests);
  }
  set_attribute(root, "name", "optbench");
  set_totals(root, all);
  std::ostringstream text;
  document.save(text, "  ");
  return text.str();
}

}  // namespace optbench::report
