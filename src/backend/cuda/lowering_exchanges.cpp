// What a segment ends with: a sum or a transfer, between the devices or through the host.
#include "backend/cuda/lowering.h"

namespace inspan::cuda {

// As floats, for the host to take and replace.
void Lowering::gather_term(const Operand& term) {
    if (pending_.term.results != nullptr) {
        gpu_.add_norm({.term = pending_.term,
                       .updated = workspace_.floats(term),
                       .rows = count_of(term.rows),
                       .width = width_of(term)},
                      most(term.rows));
    }
    pending_.term = {workspace_.floats(term)};
}

Exchange Lowering::next_exchange(Rows rows) {
    return links_->next_exchange(inputs_.on_device<uint32_t>(4 * InputLayout::sequence), first_exchange_,
                                 most(rows));
}

void Lowering::reduce(const Operand& term) {
    if (links_ == nullptr) return gather_term(term);
    if (inputs_.shape().captured) {
        pending_.exchange = next_exchange(term.rows);
        pending_.sends = 1;
    } else if (most(term.rows) > 0) {
        links_->start_sum(workspace_.half, std::exchange(pending_.term, {}), count_of(term.rows),
                          most(term.rows));
        sum_under_way_ = true;
    }
}

void Lowering::send(const SendRows& launch, int64_t rows) {
    gpu_.send_rows(launch, rows);
    if (!inputs_.shape().captured) links_->wait_for_all();
}

void Lowering::transfer(const Transfer& transfer) {
    const auto& [kind, own, other] = transfer;
    dispatched_ = own.rows;
    const size_t which = own.rows == Rows::all ? 0 : 1;
    const int* owners = inputs_.on_device(inputs_.layout().owners[which]);
    const int* stage_rows = inputs_.on_device(inputs_.layout().stage_rows[which]);
    const bool routed = kind != Transfer::Kind::gather;
    const Routes own_routes = routed ? routes_of(own.rows) : Routes{};
    const int64_t rows = most(other.rows);
    if (kind == Transfer::Kind::combine) {
        pending_.exchange = next_exchange(other.rows);
        pending_.dispatched = own_routes;
        pending_.stage_rows = stage_rows;
        const Term results{nullptr, std::exchange(pending_.term.results, nullptr), pending_.term.routes};
        return send({results, pending_.exchange, {}, owners, nullptr, count_of(other.rows), width_of(own)},
                    rows);
    }
    if (kind != Transfer::Kind::collect) {
        dispatch_ = next_exchange(other.rows);
        send({{workspace_.floats(own)},
              dispatch_,
              own_routes,
              nullptr,
              stage_rows,
              count_of(own.rows),
              width_of(own)},
             rows);
    }
    if (kind == Transfer::Kind::dispatch) return;
    gpu_.collect_rows(
        {dispatch_, routed ? workspace_.floats(program_.routes(other.rows)) : nullptr, own_routes.held,
         owners, count_of(other.rows), announce(other).activations, own_routes.active, width_of(own)},
        rows);
}

// A term has room for one row of floats, so the shared experts' goes into the stream before the others'
// comes.
void Lowering::transfer_through_host(const Transfer& transfer) {
    if (transfer.kind == Transfer::Kind::collect && pending_.updated != nullptr)
        update_stream({}, transfer.own.rows);
    if (transfer.kind == Transfer::Kind::combine) gather_term(transfer.other);
}

}  // namespace inspan::cuda
