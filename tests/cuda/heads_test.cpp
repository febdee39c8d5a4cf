// store_heads: the norms and RoPE of heads, and their places in the KV pool.
#include <ggml.h>
#include <gtest/gtest.h>

#include <cmath>
#include <numbers>
#include <numeric>

#include "cache_pool.h"
#include "comparisons.h"

namespace inspan::cuda::test {
namespace {

constexpr Limit half_limit{"heads as halves", 5e-7};
constexpr Limit byte_limit{"heads as Q8_0", 2e-4};
constexpr float epsilon = 1e-3F;
constexpr float magnitude = 1.25F;
// Of three sequences. The last two cross the end of a page.
const std::vector<Range> positions{{0, 2}, {255, 258}, {131070, 131073}};
constexpr int tokens = 8;

double radians_per_position(int pair, int size) {
    return std::pow(500000.0, -2.0 * pair / size);
}

struct PartValues {
    int size = 0;
    int stride = 0;
    Floats values;
    Floats norm;

    HeadPart upload(Arrays& arrays) const { return {arrays.put(values), arrays.put(norm), stride, size}; }

    Floats normed(int head) const {
        Floats own(values.begin() + head * stride, values.begin() + head * stride + size);
        const double squares = std::inner_product(own.begin(), own.end(), own.begin(), 0.0);
        for (size_t i = 0; i < norm.size(); ++i) own[i] *= norm[i] / std::sqrt(squares / size + epsilon);
        return own;
    }
};

struct HeadValues {
    PartValues plain;
    PartValues rotated;
    int count = 0;

    Heads upload(Arrays& arrays) const { return {plain.upload(arrays), rotated.upload(arrays), count}; }

    Floats expected(int token, int head, int position, bool adjacent_pairs) const {
        Floats turned = rotated.normed(token * count + head);
        for (int pair = 0; pair < rotated.size / 2; ++pair) {
            float& first = turned[adjacent_pairs ? 2 * pair : pair];
            float& second = turned[adjacent_pairs ? 2 * pair + 1 : pair + rotated.size / 2];
            const double angle = position * radians_per_position(pair, rotated.size);
            const double cosine = magnitude * std::cos(angle);
            const double sine = magnitude * std::sin(angle);
            std::tie(first, second) =
                std::pair(first * cosine - second * sine, first * sine + second * cosine);
        }
        Floats whole = plain.normed(token * count + head);
        whole.insert(whole.end(), turned.begin(), turned.end());
        return whole;
    }
};

// Queries, keys and values. A latent head has its norm on the plain part, and gaps between its queries.
std::array<HeadValues, 3> random_heads(const CacheShape& shape, bool norms, Random& random) {
    const auto part = [&](int count, int size, bool has_norm, int gap = 0) {
        return PartValues{size, size + gap, random.floats(tokens * count * (size + gap), 0.2F),
                          random.floats(has_norm ? size : 0, 0.5F, 1)};
    };
    const int heads = 3 * shape.kv_heads;
    const int size = shape.head_size - shape.latent_size;
    if (shape.is_latent()) {
        return {{{part(heads, shape.latent_size, false), part(heads, size, false, 7), heads},
                 {part(1, shape.latent_size, norms), part(1, size, false), 1}}};
    }
    return {{{{}, part(heads, size, norms), heads},
             {{}, part(shape.kv_heads, size, norms), shape.kv_heads},
             {part(shape.kv_heads, size, false), {}, shape.kv_heads}}};
}

std::vector<uint64_t> frequencies_of(int size) {
    std::vector<uint64_t> frequencies(size / 2);
    for (int pair = 0; pair < size / 2; ++pair)
        frequencies[pair] = std::ldexp(radians_per_position(pair, size) / (2 * std::numbers::pi), 64);
    return frequencies;
}

void check_heads(const Gpu& gpu, const CacheShape& shape, bool adjacent_pairs, bool norms, Random& random) {
    SCOPED_TRACE(fmt::format("heads of {}, quantised {}, adjacent pairs {}, norms {}", shape.head_size,
                             shape.quantised, adjacent_pairs, norms));
    CachePool pool(shape, positions, random);
    std::vector<Place> places;
    for (int sequence = 0; sequence < std::ssize(positions); ++sequence) {
        for (int64_t position = positions[sequence].begin; position < positions[sequence].end; ++position)
            places.push_back(pool.place(sequence, static_cast<int>(position)));
    }
    const auto heads = random_heads(shape, norms, random);
    const int stride = static_cast<int>(round_up(shape.head_size, 16));
    Arrays arrays(gpu);
    const StoreHeads launch{heads[0].upload(arrays),
                            heads[1].upload(arrays),
                            heads[2].upload(arrays),
                            arrays.poisoned<uint16_t>(tokens * heads[0].count * stride),
                            pool.upload(arrays),
                            arrays.put(places),
                            arrays.count(tokens),
                            arrays.put(frequencies_of(shape.head_size - shape.latent_size)),
                            magnitude,
                            epsilon,
                            adjacent_pairs};
    gpu.store_heads(launch, tokens + 2);
    pool.download(arrays, launch.cache);

    Table queries, cells;
    Floats stored_queries, stored_cells;
    for (const uint16_t half : arrays.get(launch.query_output))
        stored_queries.push_back(ggml_fp16_to_fp32(half));
    for (int token = 0; token < tokens; ++token) {
        for (int kind = 0; kind < 3; ++kind) {
            for (int head = 0; head < heads[kind].count; ++head) {
                (kind == 0 ? queries : cells)
                    .push_back(heads[kind].expected(token, head, places[token].position, adjacent_pairs));
                if (kind == 0) continue;
                const Cell cell{kind - 1, places[token], head};
                std::ranges::copy(pool.read(cell), std::back_inserter(stored_cells));
                pool.erase(cell);
            }
        }
    }
    expect_rows(stored_queries, stride, padded_rows(queries, 0, stride), half_limit);
    expect_rows(stored_cells, shape.head_size, cells, shape.quantised ? byte_limit : half_limit);
    EXPECT_TRUE(is_poisoned(pool.bytes())) << "other cells were written";
}

void check_all_variants(const std::vector<CacheShape>& shapes) {
    const Gpu& gpu = first_gpu();
    Random random(4);
    for (const CacheShape& shape : shapes) {
        for (const bool adjacent_pairs : {false, true}) {
            for (const bool norms : {false, true}) check_heads(gpu, shape, adjacent_pairs, norms, random);
        }
    }
}

TEST(StoredHeads, AsHalves) {
    check_all_variants({{10, 1}, {20, 3}, {64, 2}, {80, 1}, {128, 2}, {256, 1}});
}

TEST(StoredHeads, AsBytes) {
    check_all_variants({{32, 3, true}, {96, 1, true}, {128, 2, true}});
}

TEST(StoredHeads, OfLatentAttention) {
    check_all_variants({{576, 1, false, 512}, {576, 1, true, 512}, {26, 1, false, 20}, {64, 1, true, 48}});
}

}  // namespace
}  // namespace inspan::cuda::test
