#include "lib/core/text.h"

#include <gtest/gtest.h>

#include "lib/report/terminal/failure_text.h"
#include "lib/report/terminal/text_layout.h"

namespace optbench::test {
namespace {

TEST(Text, NamesCannotDriveATerminal) {
  EXPECT_EQ(printable("caf\xC3\xA9 \xF0\x9F\x99\x82"), "caf\xC3\xA9 \xF0\x9F\x99\x82");
  EXPECT_EQ(printable("a\x1b[2J\n"), "a\\x1b[2J\\x0a");
  EXPECT_EQ(printable("\xC2\x9B\xFF\xC3"), "\\xc2\\x9b\\xff\\xc3");
  EXPECT_EQ(printable("\xC0\x80\xED\xA0\x80\x7F"), R"(\xc0\x80\xed\xa0\x80\x7f)");
  EXPECT_EQ(report::cell("\x1b", 5), "\\x1b ");
}

TEST(Text, SuggestsOnlyANearChoice) {
  EXPECT_EQ(suggest("bf61", {"nearest", "bf16x"}), "the choices are nearest, bf16x");
  EXPECT_EQ(suggest("Neerest", {"nearest", "b"}),
            "did you mean 'nearest'? The choices are nearest, b");
}

TEST(Text, LaysOutCellsParagraphsAndRowNumbers) {
  EXPECT_EQ(report::cell("models/\xC3\xA9t\xC3\xA9", 5), "..\xC3\xA9t\xC3\xA9");
  EXPECT_EQ(report::cell("模型", 6), "模型  ");
  EXPECT_EQ(report::cell("a/模型名", 5), "..名 ");
  EXPECT_EQ(report::cell("e\u0301", 2), "e\u0301 ");
  const std::string word(60, 'x');
  EXPECT_EQ(report::paragraph("a: ", word + " y " + word), "a: " + word + " y\n   " + word + "\n");
  EXPECT_EQ(report::row_numbers({1, 2, 3, 7, 9, 10}), "#1-3, 7, 9-10");
  EXPECT_EQ(with_commas(-1234567), "-1,234,567");
}

TEST(Text, ValuesComeInDecimalAndHex) {
  EXPECT_EQ(report::value_text(0.1F), "0.100000001 (0x3dcccccd)");
  EXPECT_EQ(report::hexadecimal(0.1), "0x1.999999999999ap-4");
}

}  // namespace
}  // namespace optbench::test
