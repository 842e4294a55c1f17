// What the diagnoses of Adafactor and LAMB share.
#pragma once

#include <optional>
#include <string>
#include <tuple>
#include <utility>

#include "lib/verify/diagnosis/known_causes.h"

namespace optbench::verify {

// A guess's rule is needed for each element, and its constants are slow to make. So each thread
// keeps the last one that it made.
template <class Make>
const auto& rule_of_guess(const Guess& guess, Make make) {
  using Key =
      std::tuple<Hyperparameters, std::optional<Hyperparameters>, int64_t, double, double, Shape>;
  thread_local std::optional<std::pair<Key, decltype(make(guess.update))>> last;
  const reference::Update& given = guess.update;
  // A NaN would never equal the key.
  const double norm = std::isnan(given.gradient_norm) ? -1 : given.gradient_norm;
  const auto key =
      std::tie(given.values, guess.in_correction, given.t, guess.scale, norm, given.shape);
  if (!last || last->first != key) {
    reference::Update update = given;
    update.gradient_scale = static_cast<float>(std::clamp(guess.scale, -1e38, 1e38));
    last.emplace(Key(key), make(update));
  }
  return last->second;
}

// The guess that the optimizer has other means: edit(means, those of the shard alone) makes them.
template <class Edit>
KnownCause other_means(std::string words, Edit edit) {
  return {std::move(words), [edit](Guess& guess) {
            const std::shared_ptr<const reference::TensorMeans> given = guess.update.means;
            if (!given) return;
            auto means = std::make_shared<reference::TensorMeans>(*given);
            edit(*means, given->of_shard ? *given->of_shard : *given);
            guess.update.means = means;
          }};
}

inline void take_weights(reference::TensorMeans& means, const reference::TensorMeans& shard) {
  means.weights = shard.weights;
}

inline void take_norms(reference::TensorMeans& means, const reference::TensorMeans& shard) {
  means.elements = shard.elements;
  means.weights = shard.weights;
  means.directions = shard.directions;
  means.products = shard.products;
  means.magnitudes = shard.magnitudes;
}

// The guess that one of the rule's fields has another value.
inline KnownCause other_setting(std::string words, const char* field, double value) {
  return {std::move(words), [=](Guess& guess) { guess.values().set(field, value); }};
}

}  // namespace optbench::verify
