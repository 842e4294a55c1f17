// Axes whose one value is itself a list. "none" is the empty one.
#pragma once

#include "lib/suite/axes/domains.h"

namespace optbench::suite {

// Of "[TYPE:]PATTERN". A comma within brackets belongs to its pattern.
Domain patterns_domain(Setter<Patterns> set);
// Of "[TYPE:]PATTERN=LR".
Domain overrides_domain(Setter<std::vector<LrOverride>> set);
Domain names_domain(Setter<std::vector<std::string>> set);
// Never empty.
Domain numbers_domain(bool whole, Setter<std::vector<double>> set);

}  // namespace optbench::suite
