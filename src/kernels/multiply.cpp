// The matrix product. Every kernel unpacks a few vectors of weights into registers and streams a tile
// of tokens past them, with the running sums in the first-level cache. One kernel thus serves one
// token, where memory is the limit, and a batch, where unpacking is shared.
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/matrix.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/multiply.cpp"
#include <hwy/foreach_target.h>

#include "kernels/compact_formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace inspan::kernels::HWY_NAMESPACE {
namespace {

using Quads = Words[panels][8];
using Totals = Floats[token_tile][panels];

// One block of each row of a strip.
template <class Format>
struct Slab {
    const std::byte* data;
    bool single;  // whether it is multiplied by one token

    HWY_INLINE const void* leads(int panel) const { return data + Format::block_bytes % 4 * panel * lanes; }
    HWY_INLINE const uint16_t* halves(int panel) const { return static_cast<const uint16_t*>(leads(panel)); }
    HWY_INLINE const uint32_t* words(int panel) const {
        return reinterpret_cast<const uint32_t*>(data + Format::block_bytes % 4 * strip_rows) + panel * lanes;
    }

    // At one token's pace the processor's prefetcher keeps ahead, provided that it sees each line touched in
    // order. Requests of ours only get in its way, but for one that has a page's address translated in time.
    // At a batch's pace it falls behind.
    template <int parts = 1>
    HWY_INLINE void fetch(int part = 0) const {
        constexpr int bytes = Format::block_bytes * strip_rows / parts;
        if (single && part == 0) prefetch_to_second_level(data + 32 * kibibyte);
        UNROLLED for (int offset = 0; offset < bytes; offset += 64) {
            const std::byte* line = data + part * bytes + offset;
            if (single) {
                [[maybe_unused]] const char touched = *reinterpret_cast<const volatile char*>(line);
            } else {
                prefetch_to_second_level(line + 16 * kibibyte);
            }
        }
    }
};

// Has the sum worked out here. The compiler would put it off, and run out of registers for its terms.
HWY_INLINE Ints settled(Ints sum) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
    asm volatile("" : "+v"(sum.raw));
#endif
    return sum;
}

HWY_INLINE Ints broadcast_word(const void* source) {
    int32_t value = 0;
    std::memcpy(&value, source, sizeof value);
    return hn::Set(i32, value);
}

template <int part, class Format, int... index>
HWY_INLINE void unpack(Slab<Format> slab, Quads& quads, std::integer_sequence<int, index...>) {
    static_assert(panels <= 2);
    ((quads[0][index] = Format::template quad<part, index>(slab.words(0)),
      quads[panels - 1][index] = Format::template quad<part, index>(slab.words(panels - 1))),
     ...);
}

// A scale in the form that add_dot takes: without VNNI, in both halves of each lane.
HWY_INLINE Ints dot_scale(Ints scale) {
    return has_quad_dot ? scale : hn::BitCast(i32, hn::DupEven(hn::BitCast(i16, scale)));
}

// sums += scales × (quads [first, first + count) · bytes). Null scales stand for 1.
template <int bits, int first, int count>
HWY_INLINE void add_dot(const Quads& quads, const int8_t* bytes, const Ints* scales, Ints* sums) {
    if constexpr (has_quad_dot) {
        Ints dots[panels];
        UNROLLED for (int p = 0; p < panels; ++p) dots[p] = scales == nullptr ? sums[p] : hn::Zero(i32);
        UNROLLED for (int q = first; q < first + count; ++q) {
            const auto input = hn::BitCast(i8, broadcast_word(bytes + 4 * q));
            UNROLLED for (int p = 0; p < panels; ++p) {
                dots[p] = hn::SumOfMulQuadAccumulate(i32, hn::BitCast(u8, quads[p][q]), input, dots[p]);
            }
        }
        UNROLLED for (int p = 0; p < panels; ++p) {
            sums[p] = scales == nullptr ? dots[p] : hn::MulAdd(dots[p], scales[p], sums[p]);
        }
    } else {
        // This many pairs of products fit 16 bits: run × 2 × (2^bits − 1) × 127 < 32768.
        constexpr int run = std::min(count, 128 >> bits);
        UNROLLED for (int start = first; start < first + count; start += run) {
            hn::Vec<decltype(i16)> pairs[panels];
            UNROLLED for (int q = start; q < start + run; ++q) {
                const auto input = hn::BitCast(i8, broadcast_word(bytes + 4 * q));
                UNROLLED for (int p = 0; p < panels; ++p) {
                    const auto product = hn::SatWidenMulPairwiseAdd(i16, hn::BitCast(u8, quads[p][q]), input);
                    pairs[p] = q == start ? product : hn::Add(pairs[p], product);
                }
            }
            UNROLLED for (int p = 0; p < panels; ++p) {
                const auto scale = scales == nullptr ? hn::Set(i16, 1) : hn::BitCast(i16, scales[p]);
                sums[p] = hn::Add(sums[p], hn::WidenMulPairwiseAdd(i32, pairs[p], scale));
            }
        }
    }
}

template <class Weights>
struct Blocks32 {
    using Format = Weights;
    using Input = ByteBlock32;

    template <int plane>
    static HWY_INLINE void add_plane(Slab<Format> slab, const Input* input, int64_t tokens, Totals& totals) {
        Quads quads;
        unpack<plane>(slab, quads, std::make_integer_sequence<int, 8>());
        constexpr bool has_minimum = requires { Format::minimum(nullptr); };
        Floats steps[panels];
        [[maybe_unused]] Floats minimums[panels];
        UNROLLED for (int p = 0; p < panels; ++p) {
            steps[p] =
                hn::Mul(Format::step(slab.words(p), slab.leads(p)), hn::Set(f32, Format::weight[plane]));
            if constexpr (has_minimum) minimums[p] = Format::minimum(slab.words(p));
        }
        for (int64_t t = 0; t < tokens; ++t) {
            Ints sums[panels];
            UNROLLED for (Ints& sum : sums) sum =
                hn::Set(i32, input[t].corrections[Format::correction[plane]]);
            add_dot<Format::bits, 0, 8>(quads, input[t].values, nullptr, sums);
            UNROLLED for (int p = 0; p < panels; ++p) {
                const Floats step = hn::Mul(steps[p], hn::Set(f32, input[t].step));
                totals[t][p] = hn::MulAdd(hn::ConvertTo(f32, sums[p]), step, totals[t][p]);
                if constexpr (has_minimum) {
                    const float sum = static_cast<float>(input[t].corrections[1]) / -ByteBlock32::offsets[1];
                    totals[t][p] = hn::MulAdd(minimums[p], hn::Set(f32, sum * input[t].step), totals[t][p]);
                }
            }
        }
    }

    static HWY_INLINE void add_block(Slab<Format> slab, const Input* input, int64_t tokens, Totals& totals) {
        slab.fetch();
        add_plane<0>(slab, input, tokens, totals);
        if constexpr (Format::planes == 2) add_plane<1>(slab, input, tokens, totals);
    }
};

// Each half of a block has its own step.
struct HalvedBlocks32 {
    using Format = NVFP4;
    using Input = ByteBlock32;

    static HWY_INLINE void add_block(Slab<Format> slab, const Input* input, int64_t tokens, Totals& totals) {
        slab.fetch();
        Quads quads;
        unpack<0>(slab, quads, std::make_integer_sequence<int, 8>());
        Floats steps[2][panels];
        UNROLLED for (int i = 0; i < 2 * panels; ++i) steps[i % 2][i / 2] =
            Format::step(slab.leads(i / 2), i % 2);
        for (int64_t t = 0; t < tokens; ++t) {
            Ints first[panels];
            Ints second[panels];
            UNROLLED for (int p = 0; p < panels; ++p) {
                first[p] = hn::Set(i32, input[t].first_half_correction);
                second[p] = hn::Sub(hn::Set(i32, input[t].corrections[MXFP4::correction[0]]), first[p]);
            }
            add_dot<Format::bits, 0, 4>(quads, input[t].values, nullptr, first);
            add_dot<Format::bits, 4, 4>(quads, input[t].values, nullptr, second);
            UNROLLED for (int p = 0; p < panels; ++p) {
                const Floats dot = hn::MulAdd(hn::ConvertTo(f32, first[p]), steps[0][p],
                                              hn::Mul(hn::ConvertTo(f32, second[p]), steps[1][p]));
                totals[t][p] = hn::MulAdd(dot, hn::Set(f32, input[t].step), totals[t][p]);
            }
        }
    }
};

template <class Weights>
struct Blocks256 {
    using Format = Weights;
    using Input = ByteBlock256;
    using Headers = typename Format::Header[panels];
    using Sums = Ints[token_tile][panels];

    template <int group>
    static HWY_INLINE void add_group(Slab<Format> slab, const Headers& headers, const Input* input,
                                     int64_t tokens, Sums& all_sums) {
        constexpr int first_scale = group * Format::scales_in_group;
        constexpr int last_scale = first_scale + Format::scales_in_group - 1;
        slab.template fetch<8>(group);
        Quads quads;
        unpack<group>(slab, quads, std::make_integer_sequence<int, 8>());
        Ints scales[2][panels];
        UNROLLED for (int p = 0; p < panels; ++p) {
            scales[0][p] = dot_scale(signed_byte<first_scale % 4>(headers[p].scales[first_scale / 4]));
            scales[1][p] = dot_scale(signed_byte<last_scale % 4>(headers[p].scales[last_scale / 4]));
        }
        add_tokens<group == 0>(quads, scales, group, input, tokens, all_sums);
    }

    template <bool is_first>
    static HWY_INLINE void add_tokens(const Quads& quads, const Ints (&scales)[2][panels], int group,
                                      const Input* input, int64_t tokens, Sums& all_sums) {
        for (int64_t t = 0; t < tokens; ++t) {
            Ints sums[panels];
            UNROLLED for (int p = 0; p < panels; ++p) sums[p] = is_first ? hn::Zero(i32) : all_sums[t][p];
            const int8_t* bytes = input[t].values + 32 * group;
            add_dot<Format::bits, 0, 8 / Format::scales_in_group>(quads, bytes, scales[0], sums);
            if constexpr (Format::scales_in_group == 2)
                add_dot<Format::bits, 4, 4>(quads, bytes, scales[1], sums);
            UNROLLED for (int p = 0; p < panels; ++p) all_sums[t][p] = settled(sums[p]);
        }
    }

    template <int... group>
    static HWY_INLINE void add_groups(Slab<Format> slab, const Headers& headers, const Input* input,
                                      int64_t tokens, Sums& sums, std::integer_sequence<int, group...>) {
        (add_group<group>(slab, headers, input, tokens, sums), ...);
    }

    // Of a compact type, whose groups share one copy of the code. The first of two planes is the high nibble.
    template <int plane>
    static HWY_INLINE void add_plane(Slab<Format> slab, const Headers& headers, int group, const Input* input,
                                     int64_t tokens, Sums& sums) {
        Quads quads;
        Ints scales[2][panels];
        UNROLLED for (int p = 0; p < panels; ++p) {
            Format::template unpack<plane>(slab.words(p), group, quads[p]);
            UNROLLED for (int half = 0; half < Format::scales_in_group; ++half) {
                const unsigned index = group * Format::scales_in_group + half;
                const Words top = hn::ShiftLeftSame(headers[p].scales[index / 4], 24 - index % 4 * 8);
                const Ints scale = hn::ShiftRight<24>(hn::BitCast(i32, top));
                scales[half][p] = dot_scale(hn::ShiftLeft<4 * (Format::planes - 1 - plane)>(scale));
            }
        }
        add_tokens<false>(quads, scales, group, input, tokens, sums);
    }

    static HWY_INLINE void add_compact_groups(Slab<Format> slab, const Headers& headers, const Input* input,
                                              int64_t tokens, Sums& sums) {
        for (int64_t t = 0; t < tokens; ++t) {
            UNROLLED for (Ints& sum : sums[t]) sum = hn::Zero(i32);
        }
        for (int group = 0; group < 8; ++group) {
            slab.template fetch<8>(group);
            add_plane<0>(slab, headers, group, input, tokens, sums);
            if constexpr (Format::planes == 2) add_plane<1>(slab, headers, group, input, tokens, sums);
        }
    }

    static HWY_INLINE void add_block(Slab<Format> slab, const Input* input, int64_t tokens, Totals& totals) {
        Headers headers;
        UNROLLED for (int p = 0; p < panels; ++p) {
            headers[p] = Format::header(slab.words(p), slab.halves(p));
        }
        Sums sums;
        if constexpr (requires { Format::planes; }) {
            add_compact_groups(slab, headers, input, tokens, sums);
        } else {
            add_groups(slab, headers, input, tokens, sums, std::make_integer_sequence<int, 8>());
        }

        constexpr int pair_count = 4 * Format::scales_in_group;
        hn::Vec<decltype(i16)> offsets[panels][pair_count];
        UNROLLED for (int p = 0; p < panels; ++p) {
            UNROLLED for (int i = 0; i < pair_count; ++i) {
                const auto bytes = hn::BitCast(i16, headers[p].offsets[i / 2]);
                offsets[p][i] = hn::ShiftRight<8>(i % 2 == 0 ? hn::ShiftLeft<8>(bytes) : bytes);
            }
        }
        for (int64_t t = 0; t < tokens; ++t) {
            UNROLLED for (int p = 0; p < panels; ++p) {
                Ints offset = hn::Zero(i32);
                UNROLLED for (int i = 0; i < pair_count; ++i) {
                    const auto pair = hn::BitCast(i16, broadcast_word(Format::sums(input[t]) + 2 * i));
                    offset = hn::Add(offset, hn::WidenMulPairwiseAdd(i32, offsets[p][i], pair));
                }
                const Floats dot = hn::NegMulAdd(hn::ConvertTo(f32, offset), headers[p].offset_step,
                                                 hn::Mul(hn::ConvertTo(f32, sums[t][p]), headers[p].step));
                totals[t][p] = hn::MulAdd(dot, hn::Set(f32, input[t].step), totals[t][p]);
            }
        }
    }
};

template <class Stored>
struct FloatBlocks {
    using Input = FloatBlock;
    using Format = FloatBlocks;
    static constexpr int block_bytes = Input::size * sizeof(Stored);

    static HWY_INLINE void add_block(Slab<Format> slab, const Input* input, int64_t tokens, Totals& totals) {
        for (int first = 0; first < Input::size; first += 8) {
            Floats weights[panels][8];
            slab.template fetch<Input::size / 8>(first / 8);
            const auto* stored = reinterpret_cast<const Stored*>(slab.data) + first * strip_rows;
            UNROLLED for (int i = 0; i < 8; ++i) {
                UNROLLED for (int p = 0; p < panels; ++p) weights[p][i] =
                    load_widened<Stored>(stored + i * strip_rows + p * lanes);
            }
            for (int64_t t = 0; t < tokens; ++t) {
                UNROLLED for (int p = 0; p < panels; ++p) {
                    Floats total = totals[t][p];
                    UNROLLED for (int i = 0; i < 8; ++i) {
                        total = hn::MulAdd(weights[p][i], hn::Set(f32, input[t].values[first + i]), total);
                    }
                    totals[t][p] = total;
                }
            }
        }
    }
};

// For one token, the loops over tokens fall away, and the sums stay in registers.
template <class Kernel, bool single>
HWY_NOINLINE void multiply_tile(const std::byte* strip, int64_t blocks,
                                const typename Kernel::Input* HWY_RESTRICT input, int64_t tokens,
                                float* HWY_RESTRICT output, int64_t output_stride, int64_t rows_left,
                                float scale) {
    if constexpr (single) tokens = 1;
    Totals totals;
    for (int64_t t = 0; t < tokens; ++t) {
        UNROLLED for (Floats& total : totals[t]) total = hn::Zero(f32);
    }
    for (int64_t block = 0; block < blocks; ++block, strip += Kernel::Format::block_bytes * strip_rows)
        Kernel::add_block({strip, single}, input + block * tokens, tokens, totals);
    for (int64_t t = 0; t < tokens; ++t) {
        for (int p = 0; p < panels && p * lanes < rows_left; ++p) {
            hn::StoreN(hn::Mul(totals[t][p], hn::Set(f32, scale)), f32,
                       output + t * output_stride + p * lanes, rows_left - p * lanes);
        }
    }
}

template <class Kernel>
void multiply_with(const Matrix& matrix, const Activations& input, Range rows, float* output,
                   int64_t stride) {
    using Input = typename Kernel::Input;
    const Bytes row_bytes = matrix.row_bytes();
    const int64_t blocks = divide_up(matrix.columns, Input::size);
    // The tokens that one pass over the weights serves should stay in the second-level cache.
    const int64_t pass = round_up(384 * kibibyte / (blocks * Bytes{sizeof(Input)}) + 1, token_tile);
    for (int64_t first = 0; first < input.tokens; first += pass) {
        for (int64_t row = rows.begin; row < rows.end; row += strip_rows) {
            for (int64_t token = first; token < std::min(first + pass, input.tokens); token += token_tile) {
                const auto tile =
                    input.tile_size(token) == 1 ? multiply_tile<Kernel, true> : multiply_tile<Kernel, false>;
                tile(matrix.data + row * row_bytes, blocks, input.tile<Input>(token), input.tile_size(token),
                     output + token * stride + row, stride, rows.end - row, matrix.scale);
            }
        }
    }
}

// Types with no kernel: ggml decodes a group of rows, and the F32 kernel takes it from there.
void multiply_decoded(const Matrix& matrix, const Activations& input, Range rows, float* output,
                      int64_t stride) {
    Matrix decoded{GGML_TYPE_F32, row_group, matrix.columns};
    std::vector<float> row_values(matrix.columns);
    std::vector<std::byte> group(row_group * decoded.row_bytes());
    decoded.data = group.data();
    decoded.scale = matrix.scale;
    for (int64_t first = rows.begin; first < rows.end; first += row_group) {
        const int64_t count = std::min(row_group, rows.end - first);
        for (int64_t row = 0; row < count; ++row) {
            const std::byte* stored = matrix.data + (first + row) * matrix.row_bytes();
            ggml_get_type_traits(matrix.type)->to_float(stored, row_values.data(), matrix.columns);
            pack_rows(decoded, {row, row + 1}, reinterpret_cast<const std::byte*>(row_values.data()));
        }
        multiply_with<FloatBlocks<float>>(decoded, input, {0, count}, output + first, stride);
    }
}

auto kernel_for(ggml_type type) {
    switch (type) {
        case GGML_TYPE_F32: return &multiply_with<FloatBlocks<float>>;
        case GGML_TYPE_F16: return &multiply_with<FloatBlocks<hwy::float16_t>>;
        case GGML_TYPE_BF16: return &multiply_with<FloatBlocks<hwy::bfloat16_t>>;
        case GGML_TYPE_Q4_0: return &multiply_with<Blocks32<Q4_0>>;
        case GGML_TYPE_Q5_0: return &multiply_with<Blocks32<Q5_0>>;
        case GGML_TYPE_Q8_0: return &multiply_with<Blocks32<Q8_0>>;
        case GGML_TYPE_IQ4_NL: return &multiply_with<Blocks32<IQ4_NL>>;
        case GGML_TYPE_MXFP4: return &multiply_with<Blocks32<MXFP4>>;
        case GGML_TYPE_Q4_1: return &multiply_with<Blocks32<WithMinimum<Q4_0>>>;
        case GGML_TYPE_Q5_1: return &multiply_with<Blocks32<WithMinimum<Q5_0>>>;
        case GGML_TYPE_NVFP4: return &multiply_with<HalvedBlocks32>;
        case GGML_TYPE_Q2_K: return &multiply_with<Blocks256<Q2_K>>;
        case GGML_TYPE_Q3_K: return &multiply_with<Blocks256<Q3_K>>;
        case GGML_TYPE_Q4_K: return &multiply_with<Blocks256<Q4_K>>;
        case GGML_TYPE_Q5_K: return &multiply_with<Blocks256<Q5_K>>;
        case GGML_TYPE_Q6_K: return &multiply_with<Blocks256<Q6_K>>;
        case GGML_TYPE_IQ1_S: return &multiply_with<Blocks256<IQ1_S>>;
        case GGML_TYPE_IQ1_M: return &multiply_with<Blocks256<IQ1_M>>;
        case GGML_TYPE_IQ2_XXS: return &multiply_with<Blocks256<IQ2_XXS>>;
        case GGML_TYPE_IQ2_XS: return &multiply_with<Blocks256<IQ2_XS>>;
        case GGML_TYPE_IQ2_S: return &multiply_with<Blocks256<IQ2_S>>;
        case GGML_TYPE_IQ3_XXS: return &multiply_with<Blocks256<IQ3_XXS>>;
        case GGML_TYPE_IQ3_S: return &multiply_with<Blocks256<IQ3_S>>;
        case GGML_TYPE_IQ4_XS: return &multiply_with<Blocks256<IQ4_XS>>;
        default: return &multiply_decoded;
    }
}

}  // namespace

void multiply_rows(const Matrix& matrix, const Activations& input, Range rows, float* output,
                   int64_t stride) {
    kernel_for(matrix.type)(matrix, input, rows, output, stride);
}

}  // namespace inspan::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace inspan::kernels {

HWY_EXPORT(multiply_rows);

void multiply(const Matrix& matrix, const Activations& input, Range rows, float* output, int64_t stride) {
    HWY_DYNAMIC_DISPATCH(multiply_rows)(matrix, input, rows, output, stride);
}

}  // namespace inspan::kernels
#endif
