#include "tiles.h"

#include <utility>

#include "block.h"
#include "settings.h"
#include "vectors.h"

namespace inspan::emulator {
namespace {

template <class Value>
void check_layout(const Value* start, int stride) {
    if (reinterpret_cast<uintptr_t>(start) % 32 != 0)
        fail_kernel({CUDA_ERROR_MISALIGNED_ADDRESS, "a tile does not start on a multiple of 32 bytes"});
    if (stride < 0 || stride * sizeof(Value) % 16 != 0)
        fail_kernel({CUDA_ERROR_MISALIGNED_ADDRESS, "a tile's stride is not a multiple of 16 bytes"});
}

using HalfRow [[gnu::vector_size(tile_size * sizeof(uint16_t))]] = uint16_t;

}  // namespace

void load_halves(Tile* tile, const uint16_t* halves, int stride) {
    check_layout(halves, stride);
    for (int row = 0; row < tile_size; ++row) widen(tile->values[row], halves + row * stride, tile_size);
}

// Interleaving the upper rows with the lower ones rotates the eight bits of a value's position by one, so
// four rounds swap its row and its column.
void load_halves_transposed(Tile* tile, const uint16_t* halves, int stride) {
    check_layout(halves, stride);
    HalfRow rows[2][tile_size];
    for (int row = 0; row < tile_size; ++row)
        std::memcpy(&rows[0][row], halves + row * stride, sizeof(HalfRow));
#pragma GCC unroll 4
    for (int round = 0; round < 4; ++round) {
#pragma GCC unroll 8
        for (int row = 0; row < tile_size / 2; ++row) {
            const HalfRow upper = rows[round % 2][row], lower = rows[round % 2][row + tile_size / 2];
            rows[1 - round % 2][2 * row] =
                __builtin_shufflevector(upper, lower, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            rows[1 - round % 2][2 * row + 1] = __builtin_shufflevector(upper, lower, 8, 24, 9, 25, 10, 26, 11,
                                                                       27, 12, 28, 13, 29, 14, 30, 15, 31);
        }
    }
    for (int row = 0; row < tile_size; ++row)
        widen(tile->values[row], reinterpret_cast<const uint16_t*>(&rows[0][row]), tile_size);
}

void load_floats(Tile* tile, const float* values, int stride) {
    check_layout(values, stride);
    for (int row = 0; row < tile_size; ++row)
        std::memcpy(tile->values[row], values + row * stride, sizeof tile->values[row]);
}

void store_floats(float* values, int stride, const Tile* tile) {
    check_layout(values, stride);
    for (int row = 0; row < tile_size; ++row)
        std::memcpy(values + row * stride, tile->values[row], sizeof tile->values[row]);
}

void clear(Tile* tile) {
    *tile = {};
}

void multiply_and_add(Tile* sum, const Tile* left, const Tile* right) {
    constexpr int rows_at_once = 8;  // enough independent sums to hide a multiplication's latency
    const float factor = settings().wrong_tiles ? 1.125F : 1.0F;
    for (int column = 0; column < tile_size; column += vector_size) {
        for (int first = 0; first < tile_size; first += rows_at_once) {
            Vector products[rows_at_once] = {};
            for (int inner = 0; inner < tile_size; ++inner) {
                const Vector terms = load_vector(&right->values[inner][column]);
#pragma GCC unroll 8
                for (int row = 0; row < rows_at_once; ++row)
                    products[row] += left->values[first + row][inner] * terms;
            }
#pragma GCC unroll 8
            for (int row = 0; row < rows_at_once; ++row) {
                float* const target = &sum->values[first + row][column];
                store_vector(target, load_vector(target) + factor * products[row]);
            }
        }
    }
}

void scale(Tile* tile, const Tile* factors) {
    for (int row = 0; row < tile_size; ++row) {
        for (int column = 0; column < tile_size; column += vector_size) {
            float* const target = &tile->values[row][column];
            store_vector(target, load_vector(target) * load_vector(&factors->values[row][column]));
        }
    }
}

}  // namespace inspan::emulator
