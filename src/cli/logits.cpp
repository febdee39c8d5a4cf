#include "cli/logits.h"

#include <cstring>

namespace inspan {
namespace {

// ggml's GPU kernels add products up in 16 bits, and so round far more than the CPU's.
bool rounds_like_the_cpu(const Device& device) {
    return device.backend != backends::ggml;
}

}  // namespace

std::vector<Logits> logits_of(Replica& replica, std::span<const std::vector<Token>> sequences, int64_t rows) {
    std::vector<Logits> logits(sequences.size());
    // Each request finds all but its last token in the cache, and so is a step of decoding.
    for (int64_t withheld = rows - 1; withheld >= 0; --withheld) {
        std::map<RequestId, size_t> places;
        for (size_t i = 0; i < sequences.size(); ++i) {
            places[replica.start({.prompt = {sequences[i].begin(), sequences[i].end() - withheld},
                                  .max_tokens = 1,
                                  .sampling = {.temperature = 0},
                                  .return_logits = true})] = i;
        }
        for (size_t left = sequences.size(); left > 0; --left) {
            const Output output = replica.next_output();
            const std::vector<uint8_t>& bytes = output.logits.get_binary();
            std::vector<float>& row =
                logits[places.at(output.request)].emplace_back(bytes.size() / sizeof(float));
            std::memcpy(row.data(), bytes.data(), row.size() * sizeof(float));
        }
    }
    return logits;
}

double error_limit(const ModelSpec& spec, const Plan& plan, const std::vector<Device>& devices) {
    const bool quantised = std::ranges::any_of(
        spec.tensors, [](const TensorSpec& tensor) { return ggml_is_quantized(tensor.type); });
    // The error of a sum in 16 bits grows with its length.
    const double ggml_error = std::clamp(1e-6 * static_cast<double>(spec.width), 5e-4, 8e-3);
    double limit = 1e-5;
    const auto allow = [&](bool applies, double error) { limit = std::max(limit, applies ? error : 0); };
    allow(plan.wire == Wire::bf16, 1e-4);
    allow(plan.capacity.cache_type != GGML_TYPE_F16, 1e-3);
    allow(plan.wire == Wire::q8, 1e-3);
    allow(quantised, 4e-3);
    allow(!std::ranges::all_of(devices, rounds_like_the_cpu), quantised ? 8e-3 : ggml_error);
    allow(quantised && spec.state.latent, 1.2e-2);
    return limit;
}

}  // namespace inspan
