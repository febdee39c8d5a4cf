// reference_logits: runs a model in libllama, and watches its routers.
#include <llama-cpp.h>

#include <cmath>

#include "backend/routing.h"
#include "formats/ggml_log.h"
#include "formats/model_file.h"
#include "ops/ops.h"
#include "support/models.h"

namespace inspan::test {
namespace {

// For each layer that has a router, its logits: token after token, and in the last layer only for the tokens
// whose output is wanted.
using RouterLogits = std::map<int, std::vector<float>>;

// libllama first asks whether a node is of interest, and calls again once it has computed one that is.
bool watch_routers(ggml_tensor* node, bool asking, void* routers) {
    constexpr std::string_view prefix = "ffn_moe_logits-";
    if (asking) return std::string_view(node->name).starts_with(prefix);
    std::vector<float>& logits =
        (*static_cast<RouterLogits*>(routers))[std::stoi(node->name + prefix.size())];
    const float* values = ggml_get_data_f32(node);
    logits.insert(logits.end(), values, values + ggml_nelements(node));
    return true;
}

std::vector<double> margins_of_last(int64_t rows, const ModelFile& model, const RouterLogits& routers) {
    const ModelSpec& spec = model.spec();
    const Routing& experts = spec.experts;
    std::vector<double> margins(rows, INFINITY);
    for (const Node& node : spec.nodes) {
        if (node.op->as<ops::Route>() == nullptr) continue;
        const auto layer = static_cast<int>(node.layer);
        if (!routers.contains(layer) || std::ssize(routers.at(layer)) < rows * experts.count)
            throw failure("libllama did not show the router of layer {}", layer);
        std::vector<float> bias(experts.count);
        if (node.weights[0]) model.read_floats(node.weights[0]->tensor, 0, bias);
        const std::span<const float> logits = std::span(routers.at(layer)).last(rows * experts.count);
        for (int64_t row = 0; row < rows; ++row)
            margins[row] =
                std::min(margins[row], routing_margin(experts, &logits[row * experts.count], bias.data()));
    }
    return margins;
}

llama_context_params context_params(size_t tokens, ggml_type cache_type, RouterLogits& routers) {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = tokens;
    // Below 32 tokens libllama keeps to its own kernels, and leaves BLAS alone.
    params.n_ubatch = 31;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = cache_type;
    // Its fused attention sums in 16 bits, so it serves only where a quantised cache demands it.
    params.flash_attn_type =
        cache_type == GGML_TYPE_F16 ? LLAMA_FLASH_ATTN_TYPE_DISABLED : LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.cb_eval = watch_routers;
    params.cb_eval_user_data = &routers;
    return params;
}

}  // namespace

ReferenceLogits reference_logits(const Path& path, const std::vector<Token>& tokens, int64_t rows,
                                 ggml_type cache_type) {
    llama_log_set(record_ggml_log, nullptr);
    ggml_backend_dev_t no_devices = nullptr;
    llama_model_params model_params = llama_model_default_params();
    model_params.devices = &no_devices;
    const llama_model_ptr model(llama_model_load_from_file(path.c_str(), model_params));
    if (!model) throw failure("libllama refuses {}: {}", path.string(), take_ggml_error());
    RouterLogits routers;
    const llama_context_ptr context(
        llama_init_from_model(model.get(), context_params(tokens.size(), cache_type, routers)));
    std::vector<Token> input = tokens;
    std::vector<int8_t> wanted(tokens.size());
    std::fill(wanted.end() - rows, wanted.end(), 1);
    llama_batch batch = llama_batch_get_one(input.data(), std::ssize(input));
    batch.logits = wanted.data();
    if (!context || llama_decode(context.get(), batch) != 0)
        throw failure("libllama failed: {}", take_ggml_error());
    ReferenceLogits reference{.margins = margins_of_last(rows, ModelFile(path), routers)};
    for (int64_t i = std::ssize(tokens) - rows; i < std::ssize(tokens); ++i) {
        const float* row = llama_get_logits_ith(context.get(), i);
        reference.rows.emplace_back(row, row + llama_vocab_n_tokens(llama_model_get_vocab(model.get())));
    }
    return reference;
}

}  // namespace inspan::test
