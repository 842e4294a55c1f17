#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "lib/core/text.h"
#include "lib/report/export/escapes.h"
#include "lib/report/export/exports.h"
#include "lib/report/terminal/failure_text.h"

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

std::string lines_as_xml(const std::string& text) {
  std::string result;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find('\n', at), text.size());
    result += xml_text(text.substr(at, end - at)) + "\n";
    at = end + 1;
  }
  return result;
}

JunitCase junit_case(const suite::CaseResult& result) {
  constexpr std::array kElements{"", "failure", "", "skipped", "error"};
  JunitCase test{result.test->id, kElements.at(static_cast<size_t>(result.status)), result.reason};
  test.seconds = result.seconds;
  test.body = failure_details(result);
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
  const auto is_red = [](const suite::CaseResult& result) {
    return result.status == Status::fail || result.status == Status::error;
  };
  if (tests.empty() && member(report.document(), "exit_status") != 0 &&
      std::none_of(report.results().begin(), report.results().end(), is_red))
    tests.push_back({"the run has a verdict", "error",
                     "no case was judged, or --strict met a warning or a skip"});
  return tests;
}

std::string counts_of(const std::vector<JunitCase>& tests) {
  const auto count = [&](const char* element) {
    return std::count_if(tests.begin(), tests.end(),
                         [&](const JunitCase& test) { return test.element == element; });
  };
  double seconds = 0;
  for (const JunitCase& test : tests) seconds += test.seconds;
  return fmt::format(R"(tests="{}" failures="{}" errors="{}" skipped="{}" time="{:.3f}")",
                     tests.size(), count("failure"), count("error"), count("skipped"), seconds);
}

std::string suite_xml(const std::string& name, const std::vector<JunitCase>& tests) {
  // Jenkins splits a class's name at its last dot.
  std::string class_name = name;
  std::replace(class_name.begin(), class_name.end(), '.', '_');
  std::string text = fmt::format("<testsuite name=\"{}\" {}>\n", xml_text(name), counts_of(tests));
  for (const JunitCase& test : tests) {
    text += fmt::format(R"(<testcase classname="optbench.{}" name="{}" time="{:.3f}">)",
                        xml_text(class_name), xml_text(test.name), test.seconds);
    if (!test.element.empty())
      text += fmt::format("<{0} message=\"{1}\">{2}</{0}>", test.element, xml_text(test.message),
                          lines_as_xml(test.body));
    if (!test.output.empty())
      text += fmt::format("<system-out>{}</system-out>", lines_as_xml(test.output));
    text += "</testcase>\n";
  }
  return text + "</testsuite>\n";
}

}  // namespace

std::string junit_xml(const SavedReport& report) {
  std::vector<std::pair<std::string, std::vector<JunitCase>>> suites;
  std::map<std::string, size_t> places;
  for (const suite::CaseResult& result : report.results()) {
    const auto [place, is_new] = places.emplace(result.test->suite, suites.size());
    if (is_new) suites.push_back({result.test->suite, {}});
    suites[place->second].second.push_back(junit_case(result));
  }
  if (std::vector<JunitCase> verdicts = verdicts_of(report); !verdicts.empty())
    suites.emplace_back("gate", std::move(verdicts));
  std::vector<JunitCase> all;
  std::string body;
  for (const auto& [name, tests] : suites) {
    all.insert(all.end(), tests.begin(), tests.end());
    body += suite_xml(name, tests);
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"optbench\" "
      "{}>\n{}</testsuites>\n",
      counts_of(all), body);
}

}  // namespace optbench::report
