// The launches that move rows between devices whose sequences are split. Without links the host moves them.
#include "backend/cuda/lowering.h"

namespace inspan::cuda {

Exchange Lowering::next_exchange(int64_t rows, int exact_width) const {
    return links_->next_exchange(inputs_.on_device<uint32_t>(4 * InputLayout::sequence), first_exchange_,
                                 rows, exact_width);
}

const int* Lowering::owners() const {
    return inputs_.on_device(inputs_.layout().owners[dispatched_ == Rows::all ? 0 : 1]);
}

const int* Lowering::stage_rows() const {
    return inputs_.on_device(inputs_.layout().stage_rows[dispatched_ == Rows::all ? 0 : 1]);
}

void Lowering::send(const SendRows& launch, int64_t rows) const {
    gpu_.send_rows(launch, rows);
    if (!inputs_.shape().captured) links_->wait_for_all();
}

void Lowering::send_own_rows(ValueId value, ValueId routes, Rows arriving) {
    dispatched_ = graph_[value].rows;
    dispatch_ = next_exchange(most(arriving));
    send({{floats(value)},
          dispatch_,
          routes != no_value ? routes_of(routes) : Routes{},
          nullptr,
          stage_rows(),
          count_of(value),
          width_of(value)},
         most(arriving));
}

void Lowering::lower(const ops::Dispatch& /*op*/, ValueId id) {
    if (links_ != nullptr) send_own_rows(graph_[id].inputs[0], graph_[id].inputs[1], Rows::received);
}

void Lowering::lower(const ops::Collect& /*op*/, ValueId id) const {
    if (links_ == nullptr) return;
    const Routes routes = routes_of(graph_[id].inputs[1]);
    gpu_.collect_rows({dispatch_, input_of(id, 1), routes.held, owners(), count_of(id), prepared_only(id),
                       routes.active, width_of(id)},
                      most(id));
}

void Lowering::lower(const ops::Gather& /*op*/, ValueId id) {
    if (links_ == nullptr) return;
    send_own_rows(graph_[id].inputs[0], no_value, Rows::gathered);
    gpu_.collect_rows({dispatch_, nullptr, {}, owners(), count_of(id), prepared_only(id), 0, width_of(id)},
                      most(id));
}

}  // namespace inspan::cuda
