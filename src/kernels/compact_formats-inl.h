// The types with blocks of 256 values that take more work to unpack than to read from memory. Their words
// keep the file's order.
#if defined(INSPAN_COMPACT_FORMATS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef INSPAN_COMPACT_FORMATS_INL_H
#undef INSPAN_COMPACT_FORMATS_INL_H
#else
#define INSPAN_COMPACT_FORMATS_INL_H
#endif

#include "kernels/codebooks.h"
#include "kernels/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace inspan::kernels::HWY_NAMESPACE {

// `count` bits of each lane, from bit `from`, moved to bit `to`.
template <int count, int to = 0>
HWY_INLINE Words field(Words words, int from) {
    const Words moved =
        from < to ? hn::ShiftLeftSame(words, to - from) : hn::ShiftRightSame(words, from - to);
    return hn::And(moved, hn::Set(u32, ((1U << count) - 1) << to));
}

// Puts four successive fields of `count` bits, from bit `from` on, in a byte each.
template <int count>
HWY_INLINE Words fields_as_bytes(Words words, int from = 0) {
    return hn::Or(
        hn::Or(field<count, 0>(words, from), field<count, 8>(words, from + count)),
        hn::Or(field<count, 16>(words, from + 2 * count), field<count, 24>(words, from + 3 * count)));
}

HWY_INLINE Words less_32(Words bytes) {
    return hn::BitCast(u32, hn::Sub(hn::BitCast(i8, bytes), hn::Set(i8, 32)));
}

// 2 × byte + 1
HWY_INLINE Words odd_bytes(Words bytes) {
    return hn::Or(hn::Add(bytes, bytes), hn::Set(u32, 0x01010101));
}

// value = step × scale × (quad − offset), which needs only the scales filled in.
template <int byte_words>
HWY_INLINE BlockHeader<byte_words> centred_header(Floats step, float unit, float offset, auto scales_of) {
    BlockHeader<byte_words> header;
    header.step = hn::Mul(step, hn::Set(f32, unit));
    header.offset_step = hn::Mul(header.step, hn::Set(f32, offset));
    UNROLLED for (int i = 0; i < byte_words; ++i) header.scales[i] = header.offsets[i] = scales_of(i);
    return header;
}

struct IQ4_XS : Grouped<136, 8 / IQ4_NL::planes, 1> {
    static constexpr int planes = IQ4_NL::planes;

    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* /*halves*/) {
        return centred_header<2>(low_half(word(words, 0)), 1, 128, [words](int i) HWY_ATTR {
            const Words high = fields_as_bytes<2>(word(words, 0), 16 + 8 * i);
            return less_32(hn::Or(fields_as_bytes<4>(word(words, 1), 16 * i), hn::ShiftLeft<4>(high)));
        });
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        UNROLLED for (int i = 0; i < 4; ++i) {
            const Words nibbles = word(words, 2 + 4 * group + i);
            quads[i] = IQ4_NL::level<plane>(byte_bits<4, 0>(nibbles));
            quads[4 + i] = IQ4_NL::level<plane>(byte_bits<4, 4>(nibbles));
        }
    }
};

// Four groups share eight words.
HWY_INLINE Words two_bit_quad(const uint32_t* words, int group, int index) {
    return byte_bits<2, 0>(hn::ShiftRightSame(word(words, group / 4 * 8 + index), group % 4 * 2));
}

struct Q2_K : Grouped<84, 2, 2> {
    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* /*halves*/) {
        Header header;
        header.step = low_half(word(words, 20));
        header.offset_step = low_half(hn::ShiftRight<16>(word(words, 20)));
        UNROLLED for (int i = 0; i < 4; ++i) {
            header.scales[i] = byte_bits<4, 0>(word(words, i));
            header.offsets[i] = byte_bits<4, 4>(word(words, i));
        }
        return header;
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        UNROLLED for (int i = 0; i < 8; ++i) quads[i] = two_bit_quad(words + 4 * strip_rows, group, i);
    }
};

struct Q3_K : Grouped<110, 3, 2> {
    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* halves) {
        return centred_header<4>(load_widened<hwy::float16_t>(halves), 1, 4, [words](int i) HWY_ATTR {
            return less_32(hn::Or(byte_bits<4, 0>(hn::ShiftRightSame(word(words, 24 + i % 2), i / 2 * 4)),
                                  byte_bits<2, 0, 4>(hn::ShiftRightSame(word(words, 26), 2 * i))));
        });
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        UNROLLED for (int i = 0; i < 8; ++i) {
            quads[i] = hn::Or(two_bit_quad(words + 8 * strip_rows, group, i),
                              byte_bits<1, 0, 2>(hn::ShiftRightSame(word(words, i), group)));
        }
    }
};

// The rest take four or eight values at a time from a codebook. A value's rank there, plus 8 if its sign bit
// is set, picks one of the type's `levels`.

template <ggml_type type>
HWY_INLINE const uint32_t* codebook() {
    static const Codebook entries = read_codebook(type);
    return entries.data();
}

HWY_INLINE Words entry(const uint32_t* entries, Words index) {
    return hn::GatherIndex(u32, entries, hn::BitCast(i32, index));
}

// Quad `index` of a group whose 32 values have a bit each in `signs`.
HWY_INLINE Words signed_quad(const Levels& levels, Words ranks, Words signs, int index) {
    const auto places = hn::Or(hn::And(hn::Iota(u8, 0), hn::Set(u8, 12)), hn::Set(u8, index / 2));
    const auto copies = hn::TableLookupBytes(hn::BitCast(u8, signs), places);
    const auto bits = hn::BitCast(u8, hn::Set(u32, 0x08040201U << index % 2 * 4));
    const auto negative = hn::IfThenElseZero(hn::TestBit(copies, bits), hn::Set(u8, 8));
    return look_up(levels, hn::Or(ranks, hn::BitCast(u32, negative)));
}

// A byte's eighth sign makes the number of negative values even.
HWY_INLINE Words with_eighth_signs(Words sevens) {
    Words parity = hn::Xor(sevens, hn::ShiftLeft<4>(sevens));
    parity = hn::Xor(parity, hn::ShiftLeft<2>(parity));
    parity = hn::Xor(parity, hn::ShiftLeft<1>(parity));
    return hn::Or(sevens, byte_bits<1, 7, 7>(parity));
}

// Scales of a nibble each, one after the other from word `first`.
template <int byte_words>
HWY_INLINE BlockHeader<byte_words> header_of_nibbles(const uint32_t* words, int first, const uint16_t* halves,
                                                     float unit, float offset) {
    return centred_header<byte_words>(
        load_widened<hwy::float16_t>(halves), unit, offset, [=](int i) HWY_ATTR {
            return odd_bytes(fields_as_bytes<4>(word(words, first + i / 2), i % 2 * 16));
        });
}

// Scales in the top nibbles of words that lie `spacing` apart.
HWY_INLINE BlockHeader<2> header_of_tops(const uint32_t* words, int first, int spacing,
                                         const uint16_t* halves, float unit, float offset) {
    return centred_header<2>(load_widened<hwy::float16_t>(halves), unit, offset, [=](int i) HWY_ATTR {
        Words bytes = hn::Zero(u32);
        UNROLLED for (int j = 3; j >= 0; --j) bytes =
            hn::Or(hn::ShiftLeft<8>(bytes), hn::ShiftRight<28>(word(words, first + (4 * i + j) * spacing)));
        return odd_bytes(bytes);
    });
}

// ±8, ±25 and ±43, from 43.
constexpr Levels iq2_levels = {51, 68, 86, 0, 0, 0, 0, 0, 35, 18, 0};

HWY_INLINE void unpack_iq2(const uint32_t* entries, Words signs, Words* quads, auto index_of) {
    UNROLLED for (int i = 0; i < 4; ++i) {
        const Words ranks = entry(entries, index_of(i));
        quads[2 * i] = signed_quad(iq2_levels, byte_bits<4, 0>(ranks), signs, 2 * i);
        quads[2 * i + 1] = signed_quad(iq2_levels, byte_bits<4, 4>(ranks), signs, 2 * i + 1);
    }
}

struct IQ2_XXS : Grouped<66, 7, 1> {
    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* halves) {
        return header_of_tops(words, 1, 2, halves, 0.125F, 43);
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        const uint32_t* entries = codebook<GGML_TYPE_IQ2_XXS>();
        unpack_iq2(entries, with_eighth_signs(fields_as_bytes<7>(word(words, 2 * group + 1))), quads,
                   [=](int i) HWY_ATTR { return field<8>(word(words, 2 * group), 8 * i); });
    }
};

struct IQ2_XS : Grouped<74, 7, 2> {
    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* halves) {
        return header_of_nibbles<4>(words, 16, halves, 0.125F, 43);
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        const uint32_t* entries = codebook<GGML_TYPE_IQ2_XS>();
        const Words first = word(words, 2 * group), second = word(words, 2 * group + 1);
        const Words sevens = hn::Or(hn::Or(field<7, 0>(first, 9), field<7, 8>(first, 25)),
                                    hn::Or(field<7, 16>(second, 9), field<7, 24>(second, 25)));
        unpack_iq2(entries, with_eighth_signs(sevens), quads,
                   [=](int i) HWY_ATTR { return field<9>(i < 2 ? first : second, i % 2 * 16); });
    }
};

struct IQ2_S : Grouped<82, 7, 2> {
    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* halves) {
        return header_of_nibbles<4>(words, 18, halves, 0.125F, 43);
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        const uint32_t* entries = codebook<GGML_TYPE_IQ2_S>();
        const Words high = hn::ShiftRightSame(word(words, 16 + group / 4), group % 4 * 8);
        unpack_iq2(entries, word(words, 8 + group), quads, [=](int i) HWY_ATTR {
            return hn::Or(field<8>(word(words, group), 8 * i), field<2, 8>(high, 2 * i));
        });
    }
};

struct IQ3_XXS : Grouped<98, 6, 1> {
    // ±2, ±6 and so on to ±26, and ±31, from 31.
    static constexpr Levels levels = {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0};

    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* halves) {
        return header_of_tops(words, 16, 1, halves, 0.5F, 31);
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        const uint32_t* entries = codebook<GGML_TYPE_IQ3_XXS>();
        const Words signs = with_eighth_signs(fields_as_bytes<7>(word(words, 16 + group)));
        UNROLLED for (int i = 0; i < 8; ++i) {
            const Words index = field<8>(word(words, 2 * group + i / 4), i % 4 * 8);
            quads[i] = signed_quad(levels, entry(entries, index), signs, i);
        }
    }
};

struct IQ3_S : Grouped<110, 4, 1> {
    // Half of the odd numbers to ±15, from 7.5.
    static constexpr Levels levels = {8, 9, 10, 11, 12, 13, 14, 15, 7, 6, 5, 4, 3, 2, 1, 0};

    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* halves) {
        return header_of_nibbles<2>(words, 26, halves, 2, 7.5F);
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        const uint32_t* entries = codebook<GGML_TYPE_IQ3_S>();
        const Words high = hn::ShiftRightSame(word(words, 16 + group / 4), group % 4 * 8);
        UNROLLED for (int i = 0; i < 8; ++i) {
            const Words index =
                hn::Or(field<8>(word(words, 2 * group + i / 4), i % 4 * 8), field<1, 8>(high, i));
            quads[i] = signed_quad(levels, entry(entries, index), word(words, 18 + group), i);
        }
    }
};

// In the IQ1 types a value is −1, 0 or 1, and a sign bit moves a whole entry by ±1/8. Each group has 16 bits
// besides the low bytes of its indices.

// In eighths, from 9.
constexpr Levels iq1_levels = {2, 10, 18, 0, 0, 0, 0, 0, 0, 8, 16};

HWY_INLINE void unpack_iq1(const uint32_t* words, int group, int high_spacing, Words* quads, auto sign_bit) {
    const uint32_t* entries = codebook<GGML_TYPE_IQ1_S>();
    const Words high = hn::ShiftRightSame(word(words, 8 + group / 2), group % 2 * 16);
    UNROLLED for (int i = 0; i < 4; ++i) {
        const Words index = hn::Or(field<8>(word(words, group), 8 * i), field<3, 8>(high, high_spacing * i));
        const Ints negative = hn::ShiftRight<31>(hn::BitCast(i32, hn::ShiftLeftSame(high, 31 - sign_bit(i))));
        const Words codes =
            hn::OrAnd(entry(entries, index), hn::BitCast(u32, negative), hn::Set(u32, 0x88888888));
        quads[2 * i] = look_up(iq1_levels, byte_bits<4, 0>(codes));
        quads[2 * i + 1] = look_up(iq1_levels, byte_bits<4, 4>(codes));
    }
}

struct IQ1_S : Grouped<50, 5, 1> {
    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* halves) {
        return centred_header<2>(load_widened<hwy::float16_t>(halves), 0.125F, 9, [words](int i) HWY_ATTR {
            const Words first = word(words, 8 + 2 * i), second = word(words, 9 + 2 * i);
            return odd_bytes(hn::Or(hn::Or(field<3, 0>(first, 12), field<3, 8>(first, 28)),
                                    hn::Or(field<3, 16>(second, 12), field<3, 24>(second, 28))));
        });
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        unpack_iq1(words, group, 3, quads, [](int) { return 15; });
    }
};

struct IQ1_M : Grouped<56, 5, 2> {
    // Every 16 bits have four scales, and a nibble of the step.
    static HWY_INLINE Header header(const uint32_t* words, const uint16_t* /*halves*/) {
        const Words first = word(words, 12), second = word(words, 13);
        const Words step = hn::Or(hn::Or(field<4, 0>(first, 12), field<4, 4>(first, 28)),
                                  hn::Or(field<4, 8>(second, 12), field<4, 12>(second, 28)));
        return centred_header<4>(low_half(step), 0.125F, 9, [=](int i) HWY_ATTR {
            return odd_bytes(fields_as_bytes<3>(i < 2 ? first : second, i % 2 * 16));
        });
    }

    template <int plane>
    static HWY_INLINE void unpack(const uint32_t* words, int group, Words* quads) {
        unpack_iq1(words, group, 4, quads, [](int i) { return 4 * i + 3; });
    }
};

}  // namespace inspan::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
