// What each framework's settings mean, with its defaults. docs/from.md lists them.
#pragma once

#include "lib/import/draft.h"

namespace optbench::importer {

void draft_from_megatron_arguments(Draft& draft);
void draft_from_bridge(Draft& draft);
void draft_from_nemo_2(Draft& draft);
void draft_from_nemo_1(Draft& draft);
void draft_from_deepspeed(Draft& draft);

}  // namespace optbench::importer
