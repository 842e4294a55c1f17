#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

struct XXH3_state_s;

namespace optbench {

// Computes the XXH3-128 hash of all the bytes added.
class Hasher {
 public:
  Hasher();

  void add(std::span<const std::byte> bytes);
  std::string hex() const;

 private:
  std::shared_ptr<XXH3_state_s> state_;
};

}  // namespace optbench
