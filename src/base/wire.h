// What travels between ranks, and how much of it. The engine follows these rules and the planner
// prices them.
#pragma once

#include <algorithm>
#include <span>
#include <string_view>

#include "base/range.h"
#include "base/units.h"

namespace inspan {

// There is no f16, because real activations overflow it.
enum class Wire { f32, bf16, q8 };

constexpr std::string_view wire_name(Wire wire) {
    return wire == Wire::f32 ? "f32" : wire == Wire::bf16 ? "bf16" : "q8";
}

// q8 sends one bf16 step for each block of this many bytes.
constexpr int wire_block = 32;

constexpr Bytes wire_bytes(Wire wire, int64_t values) {
    return wire == Wire::f32    ? 4 * values
           : wire == Wire::bf16 ? 2 * values
                                : values + 2 * divide_up(values, wire_block);
}

// With a narrow wire, terms of this many tokens also cross a GPU's own link as bf16. Smaller ones would gain
// less than widening them costs.
constexpr int64_t least_narrowed_rows = 9;

constexpr Wire wire_for(Wire wire, double rows) {
    return rows >= least_narrowed_rows ? wire : Wire::f32;
}

// In a direct all-reduce every rank sends all its values to every other, in one round. Otherwise each
// rank sums one part and then shares it: two rounds, but 2 / ranks of the bytes.
constexpr bool reduces_directly(int64_t values, int64_t ranks) {
    return ranks <= 2 || values * ranks <= 32768;
}

constexpr Bytes all_reduce_sent_bytes(Wire wire, int64_t values, int64_t ranks, int64_t member) {
    if (reduces_directly(values, ranks)) return (ranks - 1) * wire_bytes(wire, values);
    Bytes sent = 0;
    for (int64_t other = 0; other < ranks; ++other) {
        sent +=
            (other == member ? ranks - 1 : 1) * wire_bytes(wire, Range{0, values}.part(other, ranks).size());
    }
    return sent;
}

// For a group whose members lie on these hosts, in rising order. Across hosts only the first rank of each
// takes part in the all-reduce, and the others exchange floats with it.
constexpr Bytes all_reduce_sent_bytes(Wire wire, int64_t values, std::span<const int> hosts, int64_t member) {
    if (hosts.front() == hosts.back()) return all_reduce_sent_bytes(wire, values, std::ssize(hosts), member);
    const auto own = std::ranges::equal_range(hosts, hosts[member]);
    if (own.begin() != hosts.begin() + member) return wire_bytes(Wire::f32, values);
    return (std::ssize(own) - 1) * wire_bytes(Wire::f32, values) +
           all_reduce_sent_bytes(wire, values, hosts.back() - hosts.front() + 1,
                                 hosts[member] - hosts.front());
}

}  // namespace inspan
