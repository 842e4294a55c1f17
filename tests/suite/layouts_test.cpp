#include <gmock/gmock.h>

#include <mutex>

#include "lib/run/layout_cost.h"
#include "lib/subject/watched_group.h"
#include "tests/support/refusal.h"
#include "tests/support/run_case.h"
#include "tests/support/temp_folder.h"

namespace optbench::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string refusal_of(const std::string& words) {
  return refusal([&] { select(words); });
}

run::LayoutCost planned(const std::string& words) {
  const suite::Case test = select(words).cases.at(0);
  return run::cost_of_case(suite::plan_case(test.config, *test.model, test.steps));
}

TEST(Layouts, AnImpossibleOneNamesWhatDoesNotDivide) {
  for (const auto& [words, cause] : std::vector<std::pair<std::string, std::string>>{
           {"tp=3",
            "tp 3 does not divide each third of dimension 1 of 'h.0.attn.c_attn.weight', which is "
            "32x96"},
           {"model=gpt2 tp=8", "tp 8 does not divide the 12 attention heads"},
           {"model=llama3-8b tp=16", "the 8 key heads of 'model.layers.0.self_attn.k_proj.weight'"},
           {"pp=4", "pp 4 does not divide the model's 2 layers"},
           {"model=lenet pp=2", "pp 2 needs a model with layers"},
           {"dp=2 ep=2", "ep 2 needs a model with experts"},
           {"model=tiny-moe dp=3 ep=3", "ep 3 does not divide the model's 8 experts"},
           {"model=tiny-moe dp=2 ep=4", "ep 4 does not divide dp x cp"},
           {"dp=4 microbatches=2", "--microbatches 2 cannot be divided among the 4 ranks"},
           {"tp=4 world=6", "does not divide --world 6"},
           {"overlap_param_gather=true", "needs --use-distributed-optimizer"},
           {"tp=2 reshard_to=dp2 sharding_type=dp_zero_gather_scatter",
            "can change only dp and cp"},
           {"reshard_to=tp3", "tp 3 does not divide"},
           {"reshard_to=dp2 checks=reference", "--reshard-to needs the resume check"},
           {"reshard_to=tp2+tp4", "a layout such as tp2+dp4"}}) {
    EXPECT_THAT(refusal_of(words), HasSubstr(cause));
  }
}

TEST(Layouts, WorldKeepsItsSizeAndFillsInDp) {
  const suite::Selection selection = select("world=4 tensor_model_parallel_size=1,2,8");
  ASSERT_EQ(selection.cases.size(), 2);
  EXPECT_EQ(selection.cases[0].id, "custom/dp=4");
  EXPECT_EQ(selection.cases[1].id, "custom/dp=2,microbatches=4,tp=2");
  for (const suite::Case& test : select("topology world=2").cases)
    EXPECT_EQ(test.config.mesh.world(), 2);
  EXPECT_EQ(select("reshard_to=DP4xTP2").cases.at(0).id, "custom/reshard_to=tp2+dp4");
}

TEST(Layouts, MicrobatchesAreTheSweepsLargestAndEveryReproSaysSo) {
  const test::Run sweep("model=300 steps=2 backend=cpu dp=1,2 cp=1,2 checks=reference");
  for (const run::CaseResult& result : sweep.results()) {
    EXPECT_EQ(result.digest, sweep.results()[0].digest.value());
    EXPECT_THAT(result.repro, HasSubstr("--microbatches 4"));
  }
}

TEST(Layouts, TensorsAreCutByTheRulesOfTheRealModels) {
  const auto shard = [](const std::string& name, const std::string& tensor, const comm::Mesh& mesh,
                        int rank) {
    const workload::Model model = workload::load_model(name);
    const auto found = std::ranges::find(model.tensors, tensor, &workload::TensorSpec::name);
    return workload::Partition(model, mesh, true)
        .placement(static_cast<size_t>(found - model.tensors.begin()), rank);
  };
  const auto shape = [&](const std::string& name, const std::string& tensor, int rank = 1) {
    return shard(name, tensor, {.tp = 4}, rank).value().shard.value().shape;
  };
  EXPECT_THAT(shape("llama3-8b", "model.layers.0.self_attn.k_proj.weight"), ElementsAre(256, 4096));
  EXPECT_THAT(shape("llama3-8b", "model.layers.0.mlp.down_proj.weight"), ElementsAre(4096, 3584));
  EXPECT_THAT(shape("llama3-8b", "lm_head.weight"), ElementsAre(32064, 4096));
  EXPECT_THAT(shape("gpt2", "h.0.mlp.c_proj.weight"), ElementsAre(768, 768));
  EXPECT_THAT(shape("gpt2", "wpe.weight"), ElementsAre(1024, 768));
  EXPECT_THAT(shape("gpt2", "wte.weight"), ElementsAre(12672, 768));
  EXPECT_THAT(shape("gpt2", "wte.weight", 3), ElementsAre(50257 - 3 * 12672, 768));
  // Rank 1's heads of Q, then of K.
  const ElementMap fused = shard("gpt2", "h.0.attn.c_attn.bias", {.tp = 4}, 1)->shard->elements;
  EXPECT_EQ(std::pair(fused.logical(0), fused.logical(192)), std::pair(192L, 768L + 192));
  EXPECT_TRUE(shard("gpt2", "h.0.mlp.c_proj.bias", {.tp = 4}, 1)->is_partial_over_tp);
  EXPECT_EQ(shard("gpt2", "wte.weight", {.pp = 3}, 2)->tie, optim::Tie::copy);
  EXPECT_FALSE(shard("gpt2", "wte.weight", {.pp = 3}, 1));
  EXPECT_FALSE(shard("llama3-8b", "model.embed_tokens.weight", {.pp = 2}, 1));
  const std::string expert = "model.layers.0.block_sparse_moe.experts.5.w2.weight";
  EXPECT_FALSE(shard("mixtral-8x7b", expert, {.dp = 4, .ep = 4}, 1));
  EXPECT_TRUE(shard("mixtral-8x7b", expert, {.dp = 4, .ep = 4}, 2)->is_expert);
  EXPECT_THAT(select("model=lenet tp=2").cases.at(0).warnings,
              ElementsAre(HasSubstr("tp splits no tensor")));
}

TEST(Layouts, APaddedVocabularyWithEmptyShardsHasOneRanksDigest) {
  const TempFolder folder;
  const std::string model =
      folder.write("config.json", R"({"model_type": "qwen3", "vocab_size": 131, "hidden_size": 12,
      "num_hidden_layers": 2, "intermediate_size": 24, "num_attention_heads": 12, "num_key_value_heads": 12,
      "head_dim": 2, "tie_word_embeddings": true})");
  const std::string words =
      "model=" + model +
      " steps=2 backend=cpu microbatches=3 checks=reference,topology,replicas,resume "
      "use_distributed_optimizer=true sequence_parallel=true ";
  const test::Run sweep(words + "tp=1,4 pp=1,2 dp=2");
  EXPECT_EQ(sweep.problems(), "");
  for (const run::CaseResult& result : sweep.results())
    EXPECT_EQ(result.digest, test::Run(words).result().digest.value());
  const test::Run odd(words + "tp=3");
  EXPECT_EQ(std::pair(odd.problems(), odd.check("topology").kind),
            (std::pair<std::string, std::string>("", "bound")));
}

TEST(Plan, ItsBytesAreWhatARunAllocatesAndSends) {
  for (const std::string layout :
       {"", "view_offset=1 fp8_recipe=mxfp8 fp8_param_gather=true", "dp=2",
        "dp=4 reduce=native use_distributed_optimizer=true",
        "tp=2 dp=2 pp=2 use_distributed_optimizer=true sequence_parallel=true moment_dtype=fp8 "
        "state_block=64 ddp_bucket_size=3000",
        "model=tiny-moe layers=1 tp=2 dp=4 ep=2 use_distributed_optimizer=true fp8_recipe=delayed "
        "fp8_param_gather=true"}) {
    const auto sent_over = [&](int steps) {
      std::mutex mutex;
      std::map<std::pair<int, std::string>, size_t> sent;
      subject::FaultHooks hooks;
      hooks.wrap_world = [&](comm::Group world) {
        return std::make_shared<subject::WatchedGroup>(
            std::move(world), [&](const subject::Call& call, const std::function<void()>& proceed) {
              proceed();
              const std::lock_guard lock(mutex);
              sent[{call.world_rank, std::string(call.what)}] += call.sent_bytes;
            });
      };
      const test::Run run(layout + " checks=grad_norm backend=cpu steps=" + std::to_string(steps),
                          hooks);
      return std::pair(run.result().allocated_bytes, sent);
    };
    auto [allocated, once] = sent_over(1);
    auto twice = sent_over(2).second;
    const run::LayoutCost cost = planned(layout + " steps=1");
    ASSERT_EQ(allocated.size(), cost.ranks.size());
    for (int rank = 0; rank < std::ssize(allocated); ++rank) {
      EXPECT_EQ(cost.ranks[rank].peak(), allocated[rank]) << layout;
      for (const char* what :
           {optim::kGradientReduceScatter, optim::kGradientAllReduce, optim::kPartialSum,
            optim::kTiedSum, optim::kAmaxReduce, optim::kParameterGather}) {
        size_t expected = 0;
        for (const optim::Traffic& traffic : cost.ranks[rank].traffic)
          expected += traffic.collective == what ? traffic.sent_bytes : 0;
        EXPECT_EQ((twice[{rank, what}] - once[{rank, what}]), expected) << layout << " " << what;
      }
    }
  }
}

TEST(Plan, GivesMegatronsBytesPerParameter) {
  for (const int dp : {1, 8, 64}) {
    const auto bytes = [&](const std::string& formats) {
      const run::LayoutCost cost =
          planned("model=llama3-8b dp=" + std::to_string(dp) + " " + formats);
      EXPECT_EQ(cost.fault, "");
      return static_cast<double>(cost.ranks[cost.fullest_rank()].resting()) / 8'030'261'248;
    };
    const std::string sharded = "use_distributed_optimizer=true ";
    EXPECT_NEAR(bytes(""), 18, 1e-4);
    EXPECT_NEAR(bytes(sharded), 6 + 12.0 / dp, 1e-4);
    EXPECT_NEAR(bytes(sharded + "params_dtype=fp32"), 8 + 8.0 / dp, 1e-4);
  }
}

}  // namespace
}  // namespace optbench::test
