// The structure of a Bash script. Words keep their quotes, for expansion.h to read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace optbench::importer::shell {

// The deepest nesting of brackets, commands, calls or sourced files.
inline constexpr int kMaxNesting = 64;

struct Node {
  enum class Kind : uint8_t {
    command,   // its words
    sequence,  // its parts, in turn
    chain,     // parts, with one of &&, || and | between each two in `words`
    negation,  // of its one part
    subshell,  // around its one part
    branches,  // if: a condition and a body in turn, and last perhaps a body alone
    cases,     // of words[0]; each part is a sequence, with its patterns in `words`
    each,      // for words[0] in the other words
    repeat,    // while parts[0], parts[1]
    function   // defines the function named words[0]
  };

  Kind kind = Kind::sequence;
  size_t line = 0;
  std::vector<std::string> words = {};
  std::vector<Node> parts = {};
  size_t document = 0;  // a command's here-document in Script::documents, from 1; 0 for none
};

struct Script {
  Node root;
  std::vector<std::string> documents;
};

// Throws InputError, naming the line.
Script parse_script(std::string_view text);

}  // namespace optbench::importer::shell
