#include "base/ordered_json.h"

#include <unordered_map>

namespace inspan {
namespace {

// The library's own parser looks for each new key among all the earlier ones.
class OrderedBuilder {
public:
    OrderedJson take() { return std::move(values_.front()); }

    bool null() { return add(nullptr); }
    bool boolean(bool value) { return add(value); }
    bool number_integer(int64_t value) { return add(value); }
    bool number_unsigned(uint64_t value) { return add(value); }
    bool number_float(double value, const std::string&) { return add(value); }
    bool string(std::string& value) { return add(std::move(value)); }
    bool key(std::string& name) { return string(name); }
    bool binary(const OrderedJson::binary_t&) { return false; }
    bool parse_error(size_t, const std::string&, const OrderedJson::exception&) { return false; }

    bool start_object(size_t size) { return start_array(size); }
    bool start_array(size_t) {
        starts_.push_back(values_.size());
        return starts_.size() <= max_json_depth;
    }

    bool end_array() {
        const auto first = values_.begin() + starts_.back();
        return close(OrderedJson::array_t(std::move_iterator(first), std::move_iterator(values_.end())));
    }

    bool end_object() {
        OrderedJson::object_t entries;
        // Growing would copy the entries, since their keys are constant.
        entries.reserve((values_.size() - starts_.back()) / 2);
        std::unordered_map<std::string_view, OrderedJson*> places;
        for (size_t i = starts_.back(); i < values_.size(); i += 2) {
            const auto& name = values_[i].get_ref<const std::string&>();
            OrderedJson*& place = places[name];
            if (place == nullptr) place = &entries.emplace_back(name, nullptr).second;
            *place = std::move(values_[i + 1]);
        }
        return close(std::move(entries));
    }

private:
    bool add(OrderedJson value) {
        values_.push_back(std::move(value));
        return true;
    }

    bool close(OrderedJson container) {
        values_.resize(starts_.back());
        starts_.pop_back();
        return add(std::move(container));
    }

    std::vector<OrderedJson> values_;  // the keys and values of all the containers that are open
    std::vector<size_t> starts_;       // of each of those containers
};

}  // namespace

OrderedJson parse_ordered_json(std::string_view text, std::string_view origin) {
    OrderedBuilder builder;
    // parse_json refuses the same texts, and says why.
    return OrderedJson::sax_parse(text, &builder) ? builder.take() : OrderedJson(parse_json(text, origin));
}

std::string dump_ordered_json(const OrderedJson& json) {
    return json.dump(-1, ' ', false, OrderedJson::error_handler_t::replace);
}

}  // namespace inspan
