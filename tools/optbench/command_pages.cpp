#include "tools/optbench/command_pages.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace optbench::cli {

const std::vector<CommandPage>& command_pages() {
  static const std::vector<CommandPage> pages{
      {"watch",
       "runs your training job unchanged, and checks its steps",
       "[FLAGS] -- COMMAND...",
       "Runs a PyTorch training job with no change to its code, records a sample of its steps into "
       "a folder (the trace), and checks the gradients, the clipping, the update and any restart.",
       {{"check a job", "optbench watch -- python train.py"},
        {"keep the trace; give the same folder when the job restarts",
         "optbench watch --trace trace -- torchrun --nproc-per-node 8 train.py"},
        {"declare that the teacher module is left untrained on purpose",
         "optbench watch --allow untrained:teacher -- python train.py"}},
       {"--trace", "--steps", "--allow", "--html", "--json"}},
      {"check",
       "checks a checkpoint, or a trace that watch recorded",
       "TRACE|CHECKPOINT... [FLAGS]",
       "Tells whether a checkpoint's optimizer state is healthy, or gives the verdict on a trace "
       "again. A trace is the folder that optbench watch recorded, or a folder of those. A "
       "checkpoint is a file or folder of PyTorch, Hugging Face, Lightning, DeepSpeed or Megatron.",
       {{"is this checkpoint safe to resume from?", "optbench check output/checkpoint-500"},
        {"judge a recorded job, and write a page with its charts",
         "optbench check trace --html report.html"},
        {"declare that its restart changed the lr on purpose",
         "optbench check trace --allow new-lr"}},
       {"--allow", "--html", "--json", "--strict", "--subject-python"}},
      {"diff",
       "compares two checkpoints, or two traces",
       "FIRST SECOND [FLAGS]",
       "For two checkpoints, tells whether the second has the first's optimizer state, or goes on "
       "from it. For two traces, tells where the runs part, and whether by more than rounding.",
       {{"did the conversion keep the state?", "optbench diff output/checkpoint-500 converted"},
        {"do eight ranks train as one does?", "optbench diff trace-1-rank trace-8-ranks"}},
       {"--json", "--variant", "--subject-python"}},
      {"advise",
       "recommends the cheapest safe formats for the optimizer's state",
       "[TRACE|CHECKPOINT] [FLAGS]",
       "Finds the formats of the master weights and moments that take the least memory while the "
       "update stays close to FP32's, and says what to type to get them. It tries them on the "
       "gradients of a trace or a checkpoint, and without either on synthetic ones. The job's own "
       "settings take the place of the flags' defaults.",
       {{"from a checkpoint", "optbench advise output/checkpoint-500"},
        {"from a trace, for another beta2", "optbench advise trace --adam-beta2 0.95"},
        {"from the job's configuration alone", "optbench advise --from config.yaml"}},
       {"--from", "--model", "--lr", "--adam-beta2", "--max-drift", "--json", "--subject-python"}},
      {"run",
       "tests an optimizer in the formats and layouts that you choose; needs no job",
       "[SUITE|FILE...] [FLAGS]",
       "Runs an optimizer on a small model, and checks every element at every step: is the update "
       "right, and are the formats precise enough? A comma list gives a case for each value. With "
       "no arguments it runs the suite named quick; optbench list shows the others.",
       {{"are bf16 moments safe at these values of beta2?",
         "optbench run --moment-dtype bf16 --adam-beta2 0.95,0.999"},
        {"the same question for your job's own settings",
         "optbench run --from train.sh --moment-dtype fp32,bf16"},
        {"is your own optimizer right?", "optbench run schedules --subject my_optimizer.py:make"},
        {"do these layouts give one rank's result?",
         "optbench run --tp 1,2,4 --world 8 --use-distributed-optimizer"}},
       {"--from", "--optimizer", "--lr", "--params-dtype", "--moment-dtype", "--model", "--subject",
        "--tp", "--world", "--baseline", "--html"}},
      {"bench",
       "times an optimizer's step, after checking that it is right",
       "[SUITE|FILE...] [FLAGS]",
       "Checks each case, and then times its step against the speed that memory allows. It takes "
       "the suites and settings of optbench run. With no arguments it runs the suite named speed.",
       {{"what do bf16 moments save?", "optbench bench --model gpt2 --moment-dtype fp32,bf16"},
        {"beside PyTorch's mixed-precision step",
         "optbench bench --model gpt2 --subject optbench,torch-mixed"},
        {"fail if a step is 10% slower than in an earlier report",
         "optbench bench --baseline before.json --max-slowdown 10%"}},
       {"--model", "--optimizer", "--moment-dtype", "--subject", "--backend", "--rounds",
        "--baseline", "--json"}},
      {"compare",
       "compares a report with a baseline, as a gate for CI",
       "BASELINE NEW [FLAGS]",
       "Compares two JSON reports of run, bench, check or watch. It exits 1 on a regression: a new "
       "failure, other bits, more drift, more memory, a slower step, or a check that no longer "
       "runs.",
       {{"did this commit regress?", "optbench compare before.json results/latest.json"},
        {"as a comment for a pull request", "optbench compare before.json after.json --markdown"}},
       {"--max-slowdown", "--allow-bit-changes", "--markdown", "--json"}},
      {"report",
       "shows or merges JSON reports, and writes them as HTML, JUnit or CSV",
       "REPORT... [FLAGS]",
       "Prints stored JSON reports again, and writes them in other formats. Several reports, of "
       "shards or of separate runs, are merged into one.",
       {{"make a page of the last run", "optbench report results/latest.json --html report.html"},
        {"merge two shards", "optbench report shard-1.json shard-2.json --json whole.json"},
        {"make a baseline that is small enough to commit",
         "optbench report before.json --brief baseline.json"}},
       {"--html", "--junit", "--csv", "--json", "--brief", "--baseline"}},
      {"plan",
       "shows each rank's memory and traffic under a layout",
       "[SUITE|FILE...] [FLAGS]",
       "Works out the memory of each rank's weights, gradients and optimizer state, and what it "
       "sends in a step. It allocates nothing, so the model and the cluster may be of any size.",
       {{"a built-in model on 64 ranks",
         "optbench plan --model llama3-8b --tp 4 --world 64 --use-distributed-optimizer"},
        {"your job's own model and layout", "optbench plan --from train.sh"}},
       {"--from", "--model", "--world", "--tp", "--pp", "--use-distributed-optimizer",
        "--moment-dtype", "--json"}},
      {"list",
       "shows the suites and settings, or the cases that run would run",
       "[SUITE|FILE...] [FLAGS]",
       "With no arguments, shows the built-in suites and every axis, which is a setting of a case. "
       "With the arguments of optbench run, shows the id of each case that it would run.",
       {{"the cases of a suite", "optbench list quick"},
        {"which tensors get which lr and weight decay?",
         "optbench list --groups --model gpt2 --lr-overrides attn=5e-4"}},
       {"--filter", "--groups", "--from"}},
      {"info",
       "shows the build, the processor and the GPU",
       "",
       "Shows how this program was built, and which instruction sets, GPUs and communicators it "
       "can use here.",
       {{"can it use the GPU?", "optbench info"}}},
      {"completion",
       "prints the completion script for bash, zsh or fish",
       "SHELL",
       "Prints a script that completes optbench's commands, flags and values in bash, zsh or fish.",
       {{"save it, to source from ~/.bashrc", "optbench completion bash > optbench.bash"}}},
  };
  return pages;
}

const CommandPage& page_of(std::string_view command) {
  const auto found = std::ranges::find(command_pages(), command, &CommandPage::name);
  if (found == command_pages().end()) throw std::logic_error("no help for " + std::string(command));
  return *found;
}

const std::vector<HelpExample>& first_steps() {
  static const std::vector<HelpExample> examples{
      {"is my training job's step right? It needs no change to the job",
       "optbench watch -- python train.py"},
      {"is this checkpoint's optimizer state healthy?", "optbench check output/checkpoint-500"},
      {"which formats would save memory, and still be safe?",
       "optbench advise output/checkpoint-500"},
      {"see it work, in a few seconds and with no job", "optbench run"},
  };
  return examples;
}

}  // namespace optbench::cli
