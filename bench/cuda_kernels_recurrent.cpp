// Times the convolution and the delta rule with the heads of Qwen3.5's 35B.
#include "backend/cuda/state_steps.h"
#include "base/strings.h"
#include "cuda_kernels.h"

namespace inspan::cuda {
namespace {

std::vector<std::string> recurrent_row(const Rig& rig, int sequences, int tokens) {
    constexpr int size = 128, taps = 4;
    const int key_heads = rig.small ? 1 : 16, value_heads = 2 * key_heads;
    const int rows = sequences * tokens, channels = (2 * key_heads + value_heads) * size;
    std::vector<Run> runs(sequences);
    for (int i = 0; i < sequences; ++i)
        runs[i] = {.request = i, .position = 1, .tokens = tokens, .state_from = i, .state_to = i};
    const Memory count = rig.holding(std::array{rows}), steps = rig.holding(state_steps(runs));
    // All inputs read these, and the rates are negative.
    const Memory random = rig.holding(random_floats(int64_t{rows + taps} * channels)),
                 rates = rig.holding(std::vector(value_heads, -0.01F));
    const Memory output(Memory::Kind::device, Bytes{4} * rows * channels, "the benchmark");
    const float* values = random.at<float>();
    const int64_t history = (taps - 1) * channels, state = value_heads * size * size;
    const double convolving =
        rig.seconds(Rig::Launches::captured, 4 * history * sequences, [&](uint8_t* slots) {
            rig.gpu.convolve({values, output.at<float>(), values, reinterpret_cast<float*>(slots), history,
                              steps.at<StateStep>(), count.at<int>(), channels, taps},
                             sequences);
        });
    const double updating = rig.seconds(Rig::Launches::captured, 4 * state * sequences, [&](uint8_t* slots) {
        rig.gpu.delta_rule({values, values, values, values, rates.at<float>(), output.at<float>(),
                            reinterpret_cast<float*>(slots), state, steps.at<StateStep>(), count.at<int>(),
                            key_heads, value_heads, size, size, 1, 1e-6F},
                           sequences);
    });
    return {fmt::format("{} x {}", sequences, tokens), format_figure(1e6 * convolving),
            format_figure(1e6 * updating), rig.rate(8 * state * sequences, updating)};
}

}  // namespace

void time_recurrent_layers(const Rig& rig) {
    rig.fill_pool(random_rows(GGML_TYPE_F32, 64, 1024));
    Table table{{"sequences x tokens", "convolution", "delta rule", "GB/s of state"}};
    for (const int sequences : rig.small ? std::vector{2} : std::vector{1, 8, 32})
        table.push_back(recurrent_row(rig, sequences, 1));
    for (const int tokens : rig.small ? std::vector{20} : std::vector{4, 64, 512, 2048})
        table.push_back(recurrent_row(rig, 1, tokens));
    show("Recurrent layers: microseconds for a layer", table);
}

}  // namespace inspan::cuda
