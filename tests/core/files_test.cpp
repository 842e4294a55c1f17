#include <gmock/gmock.h>

#include "lib/core/io/json.h"
#include "lib/core/io/safetensors.h"
#include "lib/core/io/user_json.h"
#include "tests/support/refusal.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string container(const std::string& header, size_t data_bytes) {
  std::string bytes;
  for (int byte = 0; byte < 8; ++byte) bytes += static_cast<char>(header.size() >> (8 * byte));
  return bytes + header + std::string(data_bytes, '\0');
}

TEST(Safetensors, ReadsWhatItWrote) {
  const TempFolder folder;
  const auto path = folder.path() / "t.safetensors";
  SafetensorsWriter writer(
      path, {{"narrow", "BF16", {3}}, {"wide", "F32", {1, 2}}, {"none", "F16", {0}}}, {{"k", "v"}});
  writer.write_floats(1, 0, std::vector{0.1F, 0.2F});
  writer.write_floats(0, 1, std::vector{2.0F, -3.0F});
  writer.write_floats(0, 0, std::vector{1.0F});
  writer.file().create();

  const SafetensorsReader reader(path);
  EXPECT_EQ(reader.metadata().at("k"), "v");
  EXPECT_EQ(reader.tensors().at("wide").offset % 4, 0);
  std::vector<float> values(2);
  reader.read_floats(reader.tensors().at("narrow"), 1, values);
  EXPECT_THAT(values, ElementsAre(2, -3));
  reader.read_floats(reader.tensors().at("wide"), 0, values);
  EXPECT_THAT(values, ElementsAre(0.1F, 0.2F));
}

TEST(Safetensors, OpensTheFormatsOfAByteAndLess) {
  const TempFolder folder;
  for (const auto& [dtype, bytes] : {std::pair{"F4", 4U},
                                     {"F6_E2M3", 6U},
                                     {"F6_E3M2", 6U},
                                     {"F8_E4M3FNUZ", 8U},
                                     {"F8_E5M2FNUZ", 8U}}) {
    const Json header{{"a", {{"dtype", dtype}, {"shape", {2, 4}}, {"data_offsets", {0, bytes}}}}};
    const SafetensorsReader reader(folder.write("a.safetensors", container(header.dump(), bytes)));
    EXPECT_EQ(reader.tensors().at("a").bytes, bytes) << dtype;
  }
}

TEST(Safetensors, RefusesEachKindOfDamageByName) {
  const std::string two_floats = R"("a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})";
  const std::vector<std::pair<std::string, std::string>> files{
      {"", "not a safetensors file"},
      {"version https://git-lfs", "Git LFS pointer"},
      {"plain words", "not a safetensors file"},
      {container("[]", 0), "expected a JSON object"},
      {container("{" + two_floats + "}", 7), "cut short within tensor 'a'"},
      {container("{" + two_floats + "}", 9), "1 bytes follow"},
      {container("{" + two_floats + "," + two_floats + "}", 8), "key 'a' appears twice"},
      {container(
           "{" + two_floats + R"(, "b": {"dtype": "F32", "shape": [], "data_offsets": [4, 8]}})",
           8),
       "overlaps"},
      {container(R"({"a": 3})", 0), "key 'a': it has no 'dtype'"},
      {container(R"({"a": {"dtype": "F33", "shape": [], "data_offsets": [0, 4]}})", 4), "BF16"},
      {container(R"({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [0, 4]}})", 4),
       "'shape' must be"},
      {container(
           R"({"a": {"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]}})",
           0),
       "2^48"},
      {container(R"({"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 4]}})", 4),
       "span the 12 bytes"},
      {container(R"({"a": {"dtype": "F4", "shape": [3], "data_offsets": [0, 2]}})", 2),
       "whole bytes"},
      {container(R"({"__metadata__": {"a": 1}})", 0), "names to strings"}};
  const TempFolder folder;
  for (const auto& file : files) {
    EXPECT_THAT(refusal([&] { SafetensorsReader(folder.write("bad.safetensors", file.first)); }),
                testing::AllOf(HasSubstr("bad.safetensors"), HasSubstr(file.second)));
  }
}

TEST(UserJson, GivesTheValuesOfItsStrictSpelling) {
  const std::string numbers = R"([0.1, 1e-4, 4.9e-324, -0.0, 1.0, 18446744073709551615, "é\n//"])";
  EXPECT_EQ(parse_user_json(numbers, "x").dump(), parse_json(numbers, "x").dump());
  EXPECT_EQ(parse_user_json("{/* a */ \"k\": [NaN, Infinity, -Infinity,], // \xE9\n}", "x"),
            parse_json(R"({"k": ["nan", "inf", "-inf"]})", "x"));
}

TEST(UserJson, NamesTheLineAndTheCause) {
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {"{\"k\": 1,\n oops}", "x.json: line 2: "},
           {"{\n\n# a\n}", "line 3: a comment in JSON starts with //"},
           {"[\"caf\xE9\"]", "save it as UTF-8"},
           {"[\"\xF0", "save it as UTF-8"},
           {std::string("{}\0{}", 5), "zero byte"},
           {"{} {}", "line 1: "},
           {R"({"k": 1, "k": 2})", "key 'k' appears twice"},
           {std::string(100'000, '['), "nested more than 64 deep"}}) {
    const std::string& input = text;
    EXPECT_THAT(refusal([&] { parse_user_json(input, "x.json"); }), HasSubstr(words));
  }
}

TEST(Json, RefusesCommentsAndWhatWouldBeMisread) {
  const auto message = [](const std::string& text) {
    return refusal([&] { parse_json(text, "x.json"); });
  };
  EXPECT_THAT(message("{\"k\": 1,\n oops}"), HasSubstr("x.json: parse error at line 2"));
  EXPECT_THAT(message("{} // a"), HasSubstr("parse error"));
  EXPECT_THAT(message("1e999"), HasSubstr("x.json: number overflow"));
  EXPECT_THAT(message(std::string("{}\0{}", 5)), HasSubstr("UTF-8"));
  EXPECT_THAT(message(std::string(100'000, '[')), HasSubstr("nested"));
}

TEST(AtomicFile, LeavesTheOldFileAndNoDraftUnlessItIsFinished) {
  const TempFolder folder;
  const auto path = folder.write("report", "old");
  const std::string text = "new";
  AtomicFile(path).write(0, std::as_bytes(std::span(text)));
  EXPECT_THAT(refusal<ResourceError>([&] { AtomicFile(path).create(); }), HasSubstr("File exists"));
  EXPECT_EQ(read_text(path, 10), "old");
  {
    AtomicFile file(path);
    file.write(0, std::as_bytes(std::span(text)));
    file.replace();
  }
  EXPECT_EQ(read_text(path, 10), "new");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder.path()), {}), 1);
  EXPECT_THAT(refusal([&] { read_text(path, 2); }), HasSubstr("larger than"));
}

}  // namespace
}  // namespace optbench::test
