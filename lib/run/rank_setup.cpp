#include "lib/run/rank_setup.h"

#include <fmt/format.h>
#include <unistd.h>

#include <array>

#include "lib/comm/host_values.h"
#include "lib/comm/nccl.h"
#include "lib/core/host/host.h"
#include "lib/core/temporary_folder.h"
#include "lib/core/text.h"
#include "lib/run/memory_budget.h"

namespace optbench::run {
namespace {

// Empty if this rank could use it.
std::string nccl_obstacle(const backend::Description& device, int ranks_on_gpu) {
  if (device.backend != "cuda") return "it needs the cuda back end";
  if (ranks_on_gpu > 1)
    return fmt::format("it needs a GPU for each rank, and {} share one", ranks_on_gpu);
  return comm::nccl_problem();
}

void share_folder(const CaseConfig& config, const RunOptions& options, comm::Communicator& world,
                  RankSetup& setup) {
  const std::filesystem::path parent =
      options.checkpoint_folder.empty() && options.mpi_world ? "." : options.checkpoint_folder;
  std::string name;
  comm::all_or_none(world, "the making of a checkpoint folder", [&] {
    if (world.rank() != 0) return;
    const auto folder = std::make_shared<TemporaryFolder>(parent);
    setup.folder_owner = folder;
    name = folder->path().string();
  });
  setup.checkpoint_folder =
      comm::gather_texts(world, "the name of a checkpoint folder", name).front();
  comm::all_or_none(world, "the check of a checkpoint folder", [&] {
    std::error_code ignored;
    if (std::filesystem::is_directory(setup.checkpoint_folder, ignored)) return;
    throw ResourceError(
        fmt::format("it cannot see {}; give --checkpoint-dir a folder that all hosts share{}",
                    quote(setup.checkpoint_folder.string()),
                    config.reshard_to ? "" : ", or use --checkpoint state_dict"));
  });
}

}  // namespace

HostShare host_share(comm::Communicator& group) {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  const auto names = comm::gather_values(group, "the hosts' names", name);
  return {static_cast<int>(std::count(names.begin(), names.begin() + group.rank(), name)),
          static_cast<int>(std::count(names.begin(), names.end(), name))};
}

RankSetup set_up_rank(const Case& test, bool needs_folder, const RunOptions& options,
                      comm::Communicator& world) {
  const HostShare share = host_share(world);
  RankSetup setup;
  CaseConfig config = test.config;
  if (config.threads == 0) config.threads = std::max(1, usable_cores() / share.ranks);
  setup.threads = config.threads;
  backend::Description device;
  comm::all_or_none(world, "the start of the back ends", [&] {
    if (wants_gpu(config)) choose_gpu(share.index);
    setup.backend = options.make_backend(config);
    device = setup.backend->describe();
  });
  // By identity and not by count, since a launcher may show each rank only its own GPU.
  const std::vector<std::string> places =
      comm::gather_texts(world, "the ranks' devices", device.place);
  const auto ranks_on_gpu =
      static_cast<int>(std::count(places.begin(), places.end(), device.place));
  std::string obstacle;
  subject::Copies copies = options.most_copies;
  comm::all_or_none(world, "the set-up of a case", [&] {
    if (share.index == 0)
      copies = std::min(
          copies, copies_that_fit(test, {available_memory(), setup.backend->free_device_bytes(),
                                         share.ranks, ranks_on_gpu}));
    obstacle =
        options.nccl == NcclUse::never ? "it is not wanted" : nccl_obstacle(device, ranks_on_gpu);
    if (options.nccl == NcclUse::always && !obstacle.empty())
      throw ResourceError("cannot use NCCL: " + obstacle);
  });
  setup.copies = std::ranges::min(comm::gather_values(world, "the room for copies", copies));
  // A pass on a mix of devices would be reported under rank 0's alone.
  if (comm::first_to_differ(world, "the ranks' back ends", device.backend))
    throw ResourceError("only some ranks can use a GPU; choose with --backend");
  setup.uses_nccl =
      !comm::first_to_differ(world, "the choice of NCCL", obstacle) && obstacle.empty();
  if (needs_folder) share_folder(config, options, world, setup);
  return setup;
}

}  // namespace optbench::run
