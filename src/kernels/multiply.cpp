// The matrix product. Every kernel unpacks a few vectors of weights into registers and streams a tile
// of tokens past them, with the running sums in the first-level cache. One kernel thus serves one
// token, where memory is the limit, and a batch, where unpacking is shared.
#include <cstring>
#include <type_traits>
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
template <class Format, bool single>  // `single` if it is multiplied by one token
struct Slab {
    const std::byte* data;

    HWY_INLINE const void* leads(int panel) const { return data + Format::block_bytes % 4 * panel * lanes; }
    HWY_INLINE const uint16_t* halves(int panel) const { return static_cast<const uint16_t*>(leads(panel)); }
    HWY_INLINE const uint32_t* words(int panel) const {
        return reinterpret_cast<const uint32_t*>(data + Format::block_bytes % 4 * strip_rows) + panel * lanes;
    }

    // At one token's pace the prefetcher of Zen 4 keeps ahead, provided that it sees each line touched in
    // order. Requests of ours only get in its way, but for one that has a page's address translated in time.
    // It falls behind at a batch's pace, and that of Zen 3, which has no AVX-512, at any.
    static constexpr bool touches = single && lanes == 16;

    template <int parts = 1>
    HWY_INLINE void fetch(int part = 0) const {
        constexpr int bytes = Format::block_bytes * strip_rows / parts;
        if (touches && part == 0) prefetch_to_second_level(data + 32 * kibibyte);
        UNROLLED for (int offset = 0; offset < bytes; offset += 64) {
            const std::byte* line = data + part * bytes + offset;
            if (touches) {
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

// With blocks of 32, a token's products and their conversion form one long chain. With a single panel, AVX2
// keeps its units busy only if the chains of a band of tokens are interleaved.
constexpr int full_band = panels == 1 && !has_quad_dot ? 4 : 1;

template <int size>
using Band = std::integral_constant<int, size>;

// Calls visit(first token, band).
template <bool single>
HWY_INLINE void for_bands(int64_t tokens, auto visit) {
    int64_t t = 0;
    if constexpr (!single && full_band > 1) {
        for (; t + full_band <= tokens; t += full_band) visit(t, Band<full_band>());
    }
    for (; t < tokens; ++t) visit(t, Band<1>());
}

// Sums of products of bytes, for a band of tokens. With VNNI a lane holds one sum. Without, it holds two of
// 16 bits, which may wrap around on the way, provided that they fit in the end. `in_order` keeps the compiler
// from regrouping the terms.
template <int band, bool in_order = (full_band > 1)>
struct Dots {
    Ints sums[band][panels];

    HWY_INLINE void start(int token, Ints value) { UNROLLED for (Ints& sum : sums[token]) sum = value; }

    // Adds the products of `count` quads, from `first` on, with the inputs' values from `base` on.
    template <int count, class Input>
    HWY_INLINE void add(const Quads& quads, int first, const Input* input, int base = 0) {
        UNROLLED for (int q = first; q < first + count; ++q) {
            UNROLLED for (int t = 0; t < band; ++t) {
                const auto bytes = hn::BitCast(i8, broadcast_word(input[t].values + base + 4 * q));
                UNROLLED for (int p = 0; p < panels; ++p) {
                    add_quad(hn::BitCast(u8, quads[p][q]), bytes, sums[t][p]);
                    if constexpr (in_order) sums[t][p] = settled(sums[t][p]);
                }
            }
        }
    }

    // Without VNNI, both halves of each lane of `scale` hold it.
    HWY_INLINE Ints scaled(int token, int panel, Ints scale) const {
        if constexpr (has_quad_dot) return hn::Mul(sums[token][panel], scale);
        return hn::WidenMulPairwiseAdd(i32, hn::BitCast(i16, sums[token][panel]), hn::BitCast(i16, scale));
    }

    HWY_INLINE Floats total(int token, int panel) const {
        return hn::ConvertTo(f32,
                             has_quad_dot ? sums[token][panel] : scaled(token, panel, hn::Set(i32, 0x10001)));
    }

private:
    static HWY_INLINE void add_quad(hn::Vec<decltype(u8)> weights, hn::Vec<decltype(i8)> bytes, Ints& sum) {
        if constexpr (has_quad_dot) {
            sum = hn::SumOfMulQuadAccumulate(i32, weights, bytes, sum);
        } else {
            const auto pairs = hn::SatWidenMulPairwiseAdd(i16, weights, bytes);
            sum = hn::BitCast(i32, hn::Add(hn::BitCast(i16, sum), pairs));
        }
    }
};

// Less its offset, no plane's quad exceeds 16, so that half a block fits 16 bits: 16 × 16 × 127 < 32768.
template <class Weights>
struct Blocks32 {
    using Format = Weights;
    using Input = ByteBlock32;
    static constexpr bool has_minimum = requires { Format::centre(nullptr); };

    template <int plane, bool single>
    static HWY_INLINE void add_plane(Slab<Format, single> slab, const Input* input, int64_t tokens,
                                     Totals& totals) {
        Quads quads;
        Floats steps[panels];
        [[maybe_unused]] Floats centres[panels];
        UNROLLED for (int p = 0; p < panels; ++p) {
            unpack_block<Format, plane>(slab.words(p), quads[p]);
            steps[p] =
                hn::Mul(Format::step(slab.words(p), slab.leads(p)), hn::Set(f32, Format::weight[plane]));
            if constexpr (has_minimum) centres[p] = Format::centre(slab.words(p));
        }
        for_bands<single>(tokens, [&]<int band>(int64_t first, Band<band>) INLINED {
            Dots<band> dots;
            UNROLLED for (int t = 0; t < band; ++t)
                dots.start(t, hn::Set(i32, input[first + t].corrections[Format::correction[plane]]));
            dots.template add<8>(quads, 0, input + first);
            UNROLLED for (int t = 0; t < band; ++t) {
                const Input& token = input[first + t];
                UNROLLED for (int p = 0; p < panels; ++p) {
                    Floats& total = totals[first + t][p];
                    total = hn::MulAdd(dots.total(t, p), hn::Mul(steps[p], hn::Set(f32, token.step)), total);
                    if constexpr (has_minimum) total = hn::MulAdd(centres[p], hn::Set(f32, token.sum), total);
                }
            }
        });
    }

    template <bool single>
    static HWY_INLINE void add_block(Slab<Format, single> slab, const Input* input, int64_t tokens,
                                     Totals& totals) {
        slab.fetch();
        add_plane<0>(slab, input, tokens, totals);
        if constexpr (Format::planes == 2) add_plane<1>(slab, input, tokens, totals);
    }
};

// Each half of a block has its own step.
struct HalvedBlocks32 {
    using Format = NVFP4;
    using Input = ByteBlock32;

    static HWY_INLINE Ints correction(const Input& token, int half) {
        const Ints first = hn::Set(i32, token.first_half_correction);
        const Ints whole = hn::Set(i32, token.corrections[MXFP4::correction[0]]);
        if (half == 0) return first;
        if constexpr (has_quad_dot) return hn::Sub(whole, first);
        return hn::BitCast(i32, hn::Sub(hn::BitCast(i16, whole), hn::BitCast(i16, first)));
    }

    template <bool single>
    static HWY_INLINE void add_block(Slab<Format, single> slab, const Input* input, int64_t tokens,
                                     Totals& totals) {
        slab.fetch();
        Quads quads;
        Floats steps[2][panels];
        UNROLLED for (int p = 0; p < panels; ++p) {
            unpack_block<Format>(slab.words(p), quads[p]);
            UNROLLED for (int half = 0; half < 2; ++half) steps[half][p] = Format::step(slab.leads(p), half);
        }
        for_bands<single>(tokens, [&]<int band>(int64_t first, Band<band>) INLINED {
            UNROLLED for (int half = 0; half < 2; ++half) {
                Dots<band> dots;
                UNROLLED for (int t = 0; t < band; ++t) dots.start(t, correction(input[first + t], half));
                dots.template add<4>(quads, 4 * half, input + first);
                UNROLLED for (int t = 0; t < band; ++t) {
                    UNROLLED for (int p = 0; p < panels; ++p) {
                        const Floats step = hn::Mul(steps[half][p], hn::Set(f32, input[first + t].step));
                        totals[first + t][p] = hn::MulAdd(dots.total(t, p), step, totals[first + t][p]);
                    }
                }
            }
        });
    }
};

template <class Weights>
struct Blocks256 {
    using Format = Weights;
    using Input = ByteBlock256;
    using Headers = typename Format::Header[panels];
    using Sums = Ints[token_tile][panels];

    // The quads that share a sum. Without VNNI it must fit 16 bits: run × 2 × (2^bits − 1) × 127 < 32768.
    static constexpr int scale_quads = 8 / Format::scales_in_group;
    static constexpr int run = has_quad_dot ? scale_quads : std::min(scale_quads, 128 >> Format::bits);

    // In the form that Dots takes.
    template <int plane>
    static HWY_INLINE Ints scale_of(const typename Format::Header& header, unsigned index) {
        const Ints scale =
            hn::ShiftLeft<4 * (Format::planes - 1 - plane)>(signed_byte(header.scales[index / 4], index % 4));
        return has_quad_dot ? scale : hn::BitCast(i32, hn::DupEven(hn::BitCast(i16, scale)));
    }

    template <int plane, bool single>
    static HWY_INLINE void add_plane(Slab<Format, single> slab, const Headers& headers, int group,
                                     const Input* input, int64_t tokens, Sums& all_sums) {
        Quads quads;
        Ints scales[Format::scales_in_group][panels];
        UNROLLED for (int p = 0; p < panels; ++p) {
            Format::template unpack<plane>(slab.words(p), group, quads[p]);
            UNROLLED for (int half = 0; half < Format::scales_in_group; ++half) scales[half][p] =
                scale_of<plane>(headers[p], group * Format::scales_in_group + half);
        }
        for (int64_t t = 0; t < tokens; ++t) {
            Ints sums[panels];
            UNROLLED for (int p = 0; p < panels; ++p) sums[p] =
                Format::unrolled && group == 0 ? hn::Zero(i32) : all_sums[t][p];
            UNROLLED for (int q = 0; q < 8; q += run) {
                Dots<1, false> dots;
                dots.start(0, hn::Zero(i32));
                dots.add<run>(quads, q, input + t, 32 * group);
                UNROLLED for (int p = 0; p < panels; ++p) sums[p] =
                    hn::Add(sums[p], dots.scaled(0, p, scales[q / scale_quads][p]));
            }
            UNROLLED for (int p = 0; p < panels; ++p) all_sums[t][p] = settled(sums[p]);
        }
    }

    template <bool single>
    static HWY_INLINE void add_groups(Slab<Format, single> slab, const Headers& headers, const Input* input,
                                      int64_t tokens, Sums& sums) {
        const auto add_group = [&](int group) INLINED {
            slab.template fetch<8>(group);
            add_plane<0>(slab, headers, group, input, tokens, sums);
            if constexpr (Format::planes == 2) add_plane<1>(slab, headers, group, input, tokens, sums);
        };
        if constexpr (Format::unrolled) {
            UNROLLED for (int group = 0; group < 8; ++group) add_group(group);
        } else {
            for (int64_t t = 0; t < tokens; ++t) {
                UNROLLED for (Ints& sum : sums[t]) sum = hn::Zero(i32);
            }
            for (int group = 0; group < 8; ++group) add_group(group);
        }
    }

    template <bool single>
    static HWY_INLINE void add_block(Slab<Format, single> slab, const Input* input, int64_t tokens,
                                     Totals& totals) {
        Headers headers;
        UNROLLED for (int p = 0; p < panels; ++p) {
            headers[p] = Format::header(slab.words(p), slab.halves(p));
        }
        Sums sums;
        add_groups(slab, headers, input, tokens, sums);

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

    template <bool single>
    static HWY_INLINE void add_block(Slab<Format, single> slab, const Input* input, int64_t tokens,
                                     Totals& totals) {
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

// SSE2 is too rare to be worth their time to compile.
constexpr bool has_single_kernels = HWY_TARGET != HWY_SSE2;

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
        Kernel::template add_block<single>({strip}, input + block * tokens, tokens, totals);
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
                const auto tile = input.tile_size(token) == 1 ? multiply_tile<Kernel, has_single_kernels>
                                                              : multiply_tile<Kernel, false>;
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
