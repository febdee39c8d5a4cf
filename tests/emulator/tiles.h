// The arithmetic of tensor cores, on whole tiles of 16 × 16 floats.
#pragma once

#include <cstdint>

namespace inspan::emulator {

constexpr int tile_size = 16;

struct Tile {
    float values[tile_size][tile_size];
};

// Strides count values. These fail the kernel if the address or the stride is misaligned.
void load_halves(Tile* tile, const uint16_t* halves, int stride);
void load_halves_transposed(Tile* tile, const uint16_t* halves, int stride);
void load_floats(Tile* tile, const float* values, int stride);
void store_floats(float* values, int stride, const Tile* tile);

void clear(Tile* tile);
void multiply_and_add(Tile* sum, const Tile* left, const Tile* right);
void scale(Tile* tile, const Tile* factors);

}  // namespace inspan::emulator
