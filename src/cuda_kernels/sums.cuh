// What ends a block of the model: the sum over experts and ranks, the residual, and the next norm. Also the
// two halves of an all-to-all. A block takes whole rows.
#pragma once

#include "cuda_kernels/exchange.cuh"
#include "cuda_kernels/products.cuh"

namespace inspan::cuda {

constexpr uint32_t all_members = 0xFFFFFFFF;

// Calls use(column) for the thread's quads of a row, on all lanes of a warp or none.
template <class Use>
DEVICE void for_each_quad(int width, const Use& use) {
    for (int first = 4 * warp_lanes * own_warp(); first < width; first += 4 * block_threads())
        use(first + 4 * own_lane());
}

template <class Use>
DEVICE void for_each_row(const int* rows, const Use& use) {
    const int count = *rows;
    for (int row = static_cast<int>(blockIdx.x); row < count; row += static_cast<int>(gridDim.x)) use(row);
}

DEVICE int mapped_row(const int* map, int row) {
    return map != nullptr ? map[row] : row;
}

DEVICE Quad term_quad(const Term& term, int64_t row, int column, int width) {
    Quad sum = term.dense != nullptr ? load_quad(term.dense + row * width, column, width) : Quad{};
    const Routes& routes = term.routes;
    for (int slot = 0; term.results != nullptr && slot < routes.active; ++slot) {
        if (held_expert(routes, row, slot) < 0) continue;
        add_quad(sum, load_quad(term.results + (row * routes.active + slot) * width, column, width),
                 routes.table[(2 * row + 1) * routes.active + slot]);
    }
    return sum;
}

DEVICE bool has_visits(const Routes& routes, int row) {
    bool found = false;
    for (int slot = 0; slot < routes.active; ++slot) found = found || held_expert(routes, row, slot) >= 0;
    return found;
}

// Those that hold any of a dispatched row's experts, or all if rows are not dispatched.
DEVICE uint32_t visited_members(const Exchange& exchange, const Routes& dispatched, int row) {
    if (dispatched.table == nullptr) return all_members;
    uint32_t members = 0;
    for (int member = 0; member < exchange.members; ++member)
        members |= has_visits({dispatched.table, dispatched.active, exchange.experts[member]}, row)
                       ? 1U << member
                       : 0;
    return members;
}

KERNEL(send_rows, SendRows, sum_threads, 1) {
    const DeviceMailboxes mailboxes(p.exchange, p.width);
    for_each_row(p.rows, [&](int row) {
        if (p.owners != nullptr && !has_visits(p.term.routes, row)) return;
        const uint32_t readers =
            p.owners != nullptr ? 1U << p.owners[row] : visited_members(p.exchange, p.dispatched, row);
        const int target = mapped_row(p.stage_rows, row);
        for_each_quad(p.width, [&](int column) {
            mailboxes.write(readers, target, column, term_quad(p.term, row, column, p.width));
        });
        const int routes = 2 * p.dispatched.active;
        for (int i = own_thread(); i < routes; i += block_threads())
            mailboxes.write_route(target, i, p.dispatched.table[int64_t{row} * routes + i]);
    });
    mailboxes.post();
}

KERNEL(collect_rows, CollectRows, sum_threads, 1) {
    const DeviceMailboxes mailboxes(p.exchange, p.width);
    mailboxes.await(0, static_cast<int>(gridDim.x));
    for_each_row(p.rows, [&](int row) {
        const int owner = p.owners[row];
        if (p.routes != nullptr) {
            for (int i = own_thread(); i < 2 * p.active; i += block_threads())
                p.routes[int64_t{row} * 2 * p.active + i] = mailboxes.read_route(owner, row, i);
            __syncthreads();
            if (!has_visits({p.routes, p.active, p.held}, row)) return;
        }
        for_each_quad(p.width, [&](int column) {
            store_activations(p.output, row, column, mailboxes.read(owner, row, column));
        });
    });
}

// It needs a float of shared memory for each warp.
DEVICE float block_sum(float value) {
    float* sums = shared_memory<float>();
    value = lane_sum(value, warp_lanes);
    __syncthreads();
    if (own_lane() == 0) sums[own_warp()] = value;
    __syncthreads();
    float total = 0;
    for (int warp = 0; warp < block_threads() / warp_lanes; ++warp) total += sums[warp];
    return total;
}

// Returns the thread's part of the sum of squares. Terms are added in rank order and as they are in the
// mailboxes, the rank's own too, so all ranks get the same bits.
DEVICE float update_stream(const AddNorm& p, const DeviceMailboxes& mailboxes, int row, const float* stream) {
    const uint32_t senders = visited_members(p.exchange, p.dispatched, row);
    const int source = mapped_row(p.stage_rows, row);
    float squares = 0;
    for_each_quad(p.width, [&](int column) {
        Quad sum = p.sends != 0 ? Quad{} : term_quad(p.term, row, column, p.width);
        for (int member = 0; member < p.exchange.members; ++member) {
            if ((senders >> member & 1) != 0) add_quad(sum, mailboxes.read(member, source, column));
        }
        if (stream != nullptr) add_quad(sum, load_quad(stream, column, p.width));
        if (p.bias != nullptr) add_quad(sum, load_quad(p.bias, column, p.width));
        if (p.updated != nullptr) store_quad(p.updated + int64_t{row} * p.width, column, p.width, sum);
        UNROLL
        for (const float value : sum.values) squares += value * value;
    });
    return squares;
}

KERNEL(add_norm, AddNorm, sum_threads, 1) {
    const DeviceMailboxes mailboxes(p.exchange, p.width);
    if (p.sends != 0) {
        for_each_row(p.rows, [&](int row) {
            for_each_quad(p.width, [&](int column) {
                mailboxes.write(all_members, row, column, term_quad(p.term, row, column, p.width));
            });
        });
        mailboxes.post();
        mailboxes.await(static_cast<int>(blockIdx.x), 1);
    } else {
        mailboxes.await(0, static_cast<int>(gridDim.x));
    }
    for_each_row(p.rows, [&](int row) {
        const int64_t start = int64_t{row} * p.width;
        const float* stream =
            p.stream != nullptr ? p.stream + int64_t{mapped_row(p.stream_rows, row)} * p.width : nullptr;
        const float squares = update_stream(p, mailboxes, row, stream);
        if (p.weight == nullptr) return;
        const float scale = 1 / sqrtf(block_sum(squares) / static_cast<float>(p.width) + p.epsilon);
        // Each thread reads only what it has written itself.
        for_each_quad(p.width, [&](int column) {
            Quad quad = load_quad(p.updated != nullptr ? p.updated + start : stream, column, p.width);
            const Quad weight = load_quad(p.weight, column, p.width);
            UNROLL
            for (int i = 0; i < 4; ++i) quad.values[i] *= scale * weight.values[i];
            if (p.plain != nullptr) store_quad(p.plain + start, column, p.width, quad);
            store_activations(p.normed, row, column, quad);
        });
    });
}

}  // namespace inspan::cuda
