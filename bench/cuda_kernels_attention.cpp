// Times attention with the heads of Llama's 8B, over the choices that the lowering makes: splits in decode,
// and the rows of a tile in prefill. Then with other models' heads and windows.
#include <cstring>
#include <numeric>

#include "backend/cuda/attention_work.h"
#include "base/strings.h"
#include "cuda_kernels.h"
#include "sharding/plan.h"

namespace inspan::cuda {
namespace {

struct AttentionLayer {
    std::string_view name;
    int kv_heads;
    int group;
    int head_size;
    int window = 0;

    int heads() const { return kv_heads * group; }
};

constexpr AttentionLayer llama_layer{"Llama 8B", 8, 4, 128};
constexpr std::array<AttentionLayer, 5> other_layers{{{"Qwen3.5 27B", 4, 6, 256},
                                                      {"Gemma 4 31B", 4, 8, 512},
                                                      {"Gemma 4 31B, window", 16, 2, 256, 1024},
                                                      {"gpt-oss", 8, 8, 64},
                                                      {"gpt-oss, window", 8, 8, 64, 128}}};

// Each sequence has `tokens` in the step, which are the last of its `context`.
struct Step {
    int sequences;
    int tokens;
    int context;
    ggml_type cache_type;
    AttentionLayer layer = llama_layer;

    Bytes plane_bytes() const {
        return layer.kv_heads * page_cells * ggml_row_size(cache_type, layer.head_size);
    }
    // Of a sequence. With a window they are a ring.
    int pages() const {
        return static_cast<int>(
            divide_up(layer.window > 0 ? std::min(layer.window + tokens, context) : context, page_cells));
    }
    Bytes cache_bytes() const { return 2 * plane_bytes() * pages() * sequences; }
    std::string name() const {
        return fmt::format("{} x {}, {}", sequences, context, ggml_type_name(cache_type));
    }
};

// One head's part of a page. A quantised one has all its bytes, and then their steps.
std::vector<std::byte> random_cells(ggml_type type, int head_size) {
    const std::vector<std::byte> blocks = random_rows(type, page_cells, head_size);
    std::vector<std::byte> cells = blocks;
    for (int64_t i = 0; type == GGML_TYPE_Q8_0 && i < page_cells * head_size / group_values; ++i) {
        const std::byte* block = &blocks[i * (2 + group_values)];
        std::memcpy(&cells[i * group_values], block + 2, group_values);
        std::memcpy(&cells[page_cells * head_size + 2 * i], block, 2);
    }
    return cells;
}

// Of attention and of the merging of its splits.
double attention_seconds(const Rig& rig, const Step& step, int tile_rows, int splits) {
    const int heads = step.layer.heads(), group = step.layer.group, head_size = step.layer.head_size;
    const Window window{step.layer.window, step.layer.window > 0 ? step.pages() : 0};
    std::vector<Run> runs(step.sequences);
    for (int i = 0; i < step.sequences; ++i)
        runs[i] = {i, i * step.pages() * page_cells, step.context - step.tokens, step.tokens, false, i};
    const AttentionWork work = divide_attention(runs, group, tile_rows, int64_t{splits} * step.sequences,
                                                int64_t{splits - 1} * step.sequences * step.tokens, window);
    std::vector<int> pages(static_cast<size_t>(step.sequences) * step.pages());
    std::iota(pages.begin(), pages.end(), 0);
    const int rows = step.sequences * step.tokens;
    const Memory count = rig.holding(std::array{rows});
    const Memory place_list = rig.holding(work.places), tile_list = rig.holding(work.tiles),
                 page_table = rig.holding(pages);
    const Memory query_rows = rig.holding(random_rows(GGML_TYPE_F16, rows * heads, head_size));
    const Memory results(Memory::Kind::device, Bytes{4} * work.results * heads * head_size, "the benchmark");
    const Memory log_sums(Memory::Kind::device, Bytes{4} * work.results * heads, "the benchmark");
    const Memory output(Memory::Kind::device, Bytes{6} * rows * heads * head_size, "the benchmark");
    const Activations merged =
        lay_out_activations(output, {.quantised_weights = true}, rows, 1, heads * head_size);
    return rig.seconds(Rig::Launches::captured, step.cache_bytes(), [&](uint8_t* keys) {
        const Cache cache{
            keys,      keys + step.plane_bytes(),        2 * step.plane_bytes(), page_table.at<int>(),
            head_size, step.cache_type != GGML_TYPE_F16, window.ring_pages};
        rig.gpu.attend(
            {query_rows.at<uint16_t>(), cache, place_list.at<Place>(), tile_list.at<QueryTile>(),
             results.at<float>(), log_sums.at<float>(), group, head_size, tile_rows, 0, 0.088F, window.size},
            std::ssize(work.tiles), step.layer.kv_heads);
        rig.gpu.merge_splits({results.at<float>(), log_sums.at<float>(), place_list.at<Place>(), nullptr,
                              count.at<int>(), nullptr, merged, heads, 1, head_size},
                             rows);
    });
}

std::vector<std::string> decode_row(const Rig& rig, const Step& step, const std::vector<int>& split_counts) {
    std::vector<std::string> row{step.name()};
    double best = INFINITY;
    for (const int splits : split_counts) {
        const double seconds = attention_seconds(rig, step, 16, splits);
        best = std::min(best, seconds);
        row.push_back(format_figure(1e6 * seconds));
    }
    row.push_back(rig.rate(step.cache_bytes(), best));
    return row;
}

std::vector<std::string> prefill_row(const Rig& rig, const Step& step) {
    std::vector<std::string> row{step.name()};
    const double teraflops = 4e-12 * step.layer.heads() * step.layer.head_size * step.tokens *
                             (step.context - (step.tokens - 1) / 2.0);
    for (const int tile_rows : {16, 32, 64}) {
        const double seconds = attention_seconds(rig, step, tile_rows, 1);
        row.push_back(
            fmt::format("{} ({})", format_figure(1e6 * seconds), format_figure(teraflops / seconds)));
    }
    return row;
}

// Each with its best count of splits in decode, and its largest tiles in prefill.
Table other_layers_table(const Rig& rig, int context, int batch_tokens) {
    const auto split_counts = rig.small ? std::vector{2} : std::vector{1, 4, 16, 64};
    Table table{{"heads", "1 sequence", "8 sequences", fmt::format("prefill of {}", batch_tokens)}};
    for (AttentionLayer layer : other_layers) {
        if (rig.small) layer.kv_heads = 1;
        rig.fill_pool(random_cells(GGML_TYPE_F16, layer.head_size));
        std::vector<std::string> row{std::string(layer.name)};
        for (const int sequences : {1, 8}) {
            const Step step{sequences, 1, context, GGML_TYPE_F16, layer};
            double best = INFINITY;
            for (const int splits : split_counts)
                best = std::min(best, attention_seconds(rig, step, 16, splits));
            row.push_back(format_figure(1e6 * best));
        }
        const Step prefill{1, batch_tokens, context, GGML_TYPE_F16, layer};
        row.push_back(
            format_figure(1e6 * attention_seconds(rig, prefill, most_tile_rows(layer.head_size), 1)));
        table.push_back(row);
    }
    return table;
}

}  // namespace

void time_attention(const Rig& rig) {
    const auto split_counts = rig.small ? std::vector{1, 2} : std::vector{1, 2, 4, 8, 16, 32, 64};
    const auto contexts = rig.small ? std::vector{512} : std::vector{512, 2048, 8192, 32768};
    const int batch_tokens = rig.small ? 16 : 512;
    Table decode{{"sequences x context"}};
    for (const int splits : split_counts) decode[0].push_back(counted(splits, "split"));
    decode[0].emplace_back("best GB/s");
    Table prefill{{"sequences x context", "tiles of 16", "tiles of 32", "tiles of 64"}};
    for (const ggml_type type : {GGML_TYPE_F16, GGML_TYPE_Q8_0}) {
        rig.fill_pool(random_cells(type, llama_layer.head_size));
        for (const int sequences : {1, 32}) {
            for (const int context : contexts) {
                const Step step{sequences, 1, context, type};
                if (step.cache_bytes() <= rig.pool.size())
                    decode.push_back(decode_row(rig, step, split_counts));
            }
        }
        for (const int context : contexts)
            prefill.push_back(prefill_row(rig, {1, batch_tokens, context, type}));
    }
    show("Attention in decode: microseconds for a layer", decode);
    show(fmt::format("Attention in prefill, {} tokens: microseconds for a layer (TFLOP/s)", batch_tokens),
         prefill);
    const int context = rig.small ? 160 : 8192;
    show(fmt::format("Attention of other models, at a context of {}: microseconds for a layer", context),
         other_layers_table(rig, context, batch_tokens));
}

}  // namespace inspan::cuda
