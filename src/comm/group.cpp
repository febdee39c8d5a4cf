#include "comm/group.h"

#include "kernels/wire_codec.h"

namespace inspan {

Group::Group(Endpoint& endpoint, Range ranks, Wire wire)
    : endpoint_(endpoint), wire_(wire), leader_(endpoint.rank()) {
    const auto host_of = [&](int64_t rank) { return endpoint.mailboxes().host_of(static_cast<int>(rank)); };
    const bool spans_hosts = endpoint.mailboxes().spans_hosts(ranks);
    for (int rank = ranks.begin; rank < ranks.end; ++rank) {
        if (!spans_hosts || rank == ranks.begin || host_of(rank) != host_of(rank - 1))
            equals_.push_back(rank);
        if (rank == endpoint.rank()) {
            leader_ = equals_.back();
        } else if (equals_.back() == endpoint.rank()) {
            followers_.push_back(rank);
        }
    }
}

template <class Float>
std::span<Float> Group::part_of(std::span<Float> values, int rank) const {
    const Range part = Range{0, std::ssize(values)}.part(std::ranges::find(equals_, rank) - equals_.begin(),
                                                         std::ssize(equals_));
    return values.subspan(part.begin, part.size());
}

void Group::send_to_others(const Message& message) {
    for (const int rank : equals_) {
        if (rank != endpoint_.rank()) endpoint_.send(rank, message);
    }
}

void Group::add_terms(std::span<float> values) {
    for (const int rank : equals_) {
        if (rank == endpoint_.rank()) {
            kernels::decode(wire_, own_term_.data(), values, rank != equals_[0]);
        } else {
            endpoint_.receive_values(rank, wire_, values, rank != equals_[0]);
        }
    }
}

void Group::start_among_equals(std::span<const float> values) {
    if (reduces_directly(std::ssize(values), std::ssize(equals_))) {
        own_term_ = encode_message(wire_, values);
        send_to_others(own_term_);
        return;
    }
    for (const int rank : equals_) {
        if (rank != endpoint_.rank()) endpoint_.send_values(rank, wire_, part_of(values, rank));
    }
    own_term_ = encode_message(wire_, part_of(values, endpoint_.rank()));
}

void Group::finish_among_equals(std::span<float> values) {
    if (reduces_directly(std::ssize(values), std::ssize(equals_))) return add_terms(values);
    const std::span<float> own = part_of(values, endpoint_.rank());
    add_terms(own);
    const Message sum = encode_message(wire_, own);
    send_to_others(sum);
    kernels::decode(wire_, sum.data(), own, false);
    for (const int rank : equals_) {
        if (rank != endpoint_.rank()) endpoint_.receive_values(rank, wire_, part_of(values, rank));
    }
}

void Group::start_sum(std::span<const float> values) {
    if (leader_ != endpoint_.rank()) return endpoint_.send_values(leader_, Wire::f32, values);
    if (followers_.empty()) return start_among_equals(values);
    host_term_.assign(values.begin(), values.end());
    for (const int rank : followers_) endpoint_.receive_values(rank, Wire::f32, host_term_, true);
    start_among_equals(host_term_);
}

bool Group::lacks_terms() const {
    const auto lacks = [&](int rank) { return rank != endpoint_.rank() && !endpoint_.has_message(rank); };
    return leader_ != endpoint_.rank() ? lacks(leader_) : std::ranges::any_of(equals_, lacks);
}

void Group::finish_sum(std::span<float> values) {
    if (leader_ != endpoint_.rank()) return endpoint_.receive_values(leader_, Wire::f32, values);
    finish_among_equals(values);
    for (const int rank : followers_) endpoint_.send_values(rank, Wire::f32, values);
}

}  // namespace inspan
