#include "backend/cuda/lowering.h"

#include "base/error.h"

namespace inspan::cuda {
namespace {

using Kind = Op::Kind;

bool is_head_value(Value value) {
    return value == Value::query || value == Value::key || value == Value::value;
}

}  // namespace

Lowering::Lowering(const Workspace& workspace, Links* links)
    : workspace_(workspace),
      resident_(*workspace.resident),
      gpu_(resident_.gpu),
      program_(resident_.assignment.program),
      config_(resident_.assignment.model.spec().config),
      inputs_(workspace.inputs),
      links_(links),
      first_exchange_(links != nullptr ? links->exchanges() : 0),
      pending_{.stream = workspace.floats({Value::hidden})} {}

// Between devices, a rank receives a place for each of the stage's rows, and those that it has no expert for
// stay empty. The host sends it only the others.
const int* Lowering::count_of(Rows rows) const {
    if (rows == Rows::all) return inputs_.count(InputLayout::tokens);
    if (rows == Rows::outputs) return inputs_.count(InputLayout::outputs);
    if (rows == Rows::received && links_ == nullptr) return inputs_.count(InputLayout::received);
    return inputs_.count(rows == Rows::received && dispatched_ == Rows::all ? InputLayout::stage_tokens
                                                                            : InputLayout::stage_outputs);
}

int64_t Lowering::most(Rows rows) const {
    const LaunchShape& shape = inputs_.shape();
    if (rows == Rows::all) return shape.tokens;
    if (rows == Rows::outputs) return shape.outputs;
    if (rows == Rows::received && links_ == nullptr) return received_;
    return rows == Rows::received && dispatched_ == Rows::all ? shape.stage_tokens : shape.stage_outputs;
}

void Lowering::run_to(size_t segment) {
    for (; next_segment_ <= segment; ++next_segment_) end_op_ += program_.segments[next_segment_].ops.size();
    while (next_op_ < end_op_) lower(workspace_.ops[next_op_++]);
    const Segment& ended = program_.segments[segment];
    if (ended.reduced) {
        reduce(*ended.reduced);
    } else if (ended.transfer) {
        links_ != nullptr ? transfer(*ended.transfer) : transfer_through_host(*ended.transfer);
    } else if (pending_.updated != nullptr) {
        update_stream({}, program_.result.rows);
    }
}

const Op* Lowering::take(Kind kind) {
    return next_op_ < end_op_ && workspace_.ops[next_op_].kind == kind ? &workspace_.ops[next_op_++]
                                                                       : nullptr;
}

void Lowering::lower(const Op& op) {
    switch (op.kind) {
        case Kind::normalize: return normalize(op);
        case Kind::multiply: return multiply(op);
        case Kind::multiply_heads: return multiply_heads(op);
        case Kind::attend: return attend(op);
        case Kind::route: return route(op);
        case Kind::experts: return experts(op);
        case Kind::add: return add(op);
        case Kind::rotate: return;
        default:
            throw failure("internal error: the CUDA backend cannot run operation {} alone", int(op.kind));
    }
}

// Says where an operand's producer must leave it for the products that follow, and takes in their padding.
Lowering::Input& Lowering::announce(Operand operand, int64_t rows_per_token) {
    const bool is_normed = operand.value == Value::normed;
    Input& input = prepared_[is_normed ? 0 : 1] = {operand};
    if (const Op* pad = take(Kind::pad)) input = {pad->output, {}, static_cast<int>(pad->index)};
    Forms forms;
    for (const Op& op : std::span(workspace_.ops).subspan(next_op_)) {
        const bool reads = op.input == input.operand;
        if (reads &&
            (op.kind == Kind::multiply || op.kind == Kind::multiply_heads || op.kind == Kind::experts))
            forms.add(resident_.matrix(op.index).type);
        if (reads && op.kind == Kind::experts) forms.add(resident_.matrix(op.index + 1).type);
        if (op.output.value == input.operand.value) break;
    }
    input.activations = lay_out_activations(
        workspace_.buffer(is_normed ? Buffer::normed_activations : Buffer::other_activations), forms,
        most(operand.rows), rows_per_token, input.operand.width / rows_per_token);
    return input;
}

Activations Lowering::input_of(const Operand& operand) {
    const Input& input = prepared_[operand.value == Value::normed ? 0 : 1];
    if (input.operand != operand) throw failure("internal error: the input of a product was not prepared");
    return input.activations;
}

void Lowering::take_upload(const Operand& operand, int64_t rows) {
    if (operand.rows == Rows::received) received_ = rows;
    if (operand.value != Value::normed) return;
    gpu_.prepare({workspace_.floats(operand), nullptr, count_of(operand.rows), announce(operand).activations,
                  1, width_of(operand), width_of(operand)},
                 rows);
}

void Lowering::normalize(const Op& op) {
    if (is_head_value(op.input.value)) {
        head_norms_[static_cast<size_t>(op.input.value)] = resident_.vector(op.index);
        return;
    }
    AddNorm launch{.weight = resident_.vector(op.index),
                   .normed = announce(op.output).activations,
                   .epsilon = config_.norm_epsilon};
    if (op.output.value == Value::normed) {
        const std::optional<Transfer>& next = program_.segments[next_segment_ - 1].transfer;
        if (next) launch.plain = workspace_.floats(op.output);
        return update_stream(launch, op.input.rows);
    }
    launch.stream = workspace_.floats(op.input);
    launch.rows = count_of(op.input.rows);
    launch.width = width_of(op.input);
    gpu_.add_norm(launch, most(op.input.rows));
}

// Does all that is pending, and then the norm that `norm` describes, if any.
void Lowering::update_stream(AddNorm norm, Rows rows) {
    AddNorm launch = std::exchange(pending_, {});
    pending_.stream = launch.updated != nullptr ? launch.updated : launch.stream;
    if (std::exchange(sum_under_way_, false)) launch.exchange = links_->finish_sum(workspace_.half);
    launch.weight = norm.weight;
    launch.plain = norm.plain;
    launch.normed = norm.normed;
    launch.epsilon = norm.epsilon;
    launch.rows = count_of(rows);
    launch.width = static_cast<int>(config_.width);
    gpu_.add_norm(launch, most(launch.dispatched.table != nullptr ? Rows::received : rows));
}

// Products of one input are one launch, whatever their types.
void Lowering::multiply(const Op& first) {
    const Rows rows = first.input.rows;
    Product product{.input = input_of(first.input), .rows = count_of(rows), .visits_per_input = 1};
    int count = 0;
    for (const Op* op = &first; op != nullptr;) {
        Matrix& matrix = product.matrices[count++] = resident_.matrix(op->index);
        matrix.output = workspace_.floats(op->output);
        if (op->output.value == Value::partial) pending_.term.dense = matrix.output;
        if (const Op* bias = take(Kind::add_bias)) matrix.bias = resident_.vector(bias->index);
        const bool joins = count < 3 && next_op_ < end_op_ && workspace_.ops[next_op_].input == first.input;
        op = joins ? take(Kind::multiply) : nullptr;
    }
    if (const Op* gate = take(Kind::gate)) {
        const Input& output = announce(gate->output);
        product.gated = output.activations;
        product.lead = output.lead;
    }
    if (!resident_.wide_products().takes(most(rows))) return gpu_.multiply(product, most(rows));
    for (const Matrix& matrix : std::span(product.matrices, count))
        resident_.wide_products().multiply(matrix, product.input, most(rows));
    const int channels = product.matrices[0].rows;
    gpu_.prepare({product.matrices[0].output, product.matrices[1].output, product.rows, product.gated, 1,
                  channels, channels, product.lead},
                 product.gated.stride > 0 ? most(rows) : 0);
}

// Latent attention moves queries into the cache's space, and its results back.
void Lowering::multiply_heads(const Op& op) {
    const Slice& slice = program_.slices[op.index];
    const int heads = static_cast<int>(slice.matrices);
    const int stride = width_of(op.input) / heads;
    const int columns = static_cast<int>(slice.inputs());
    const Rows rows = op.input.rows;
    Product product{.matrices = {resident_.matrix(op.index)}, .rows = count_of(rows), .visits_per_input = 1};
    Matrix& matrix = product.matrices[0];
    matrix.output = workspace_.floats(op.output);
    if (columns == stride) {
        product.input = input_of(op.input);
        gpu_.multiply(product, most(rows), heads);
        const Input& next = announce(op.output);
        return gpu_.prepare({matrix.output, nullptr, product.rows, next.activations, 1, width_of(op.output),
                             width_of(op.output), next.lead},
                            most(rows));
    }
    Forms forms;
    forms.add(matrix.type);
    const float* queries = workspace_.floats(op.input);
    product.input =
        lay_out_activations(workspace_.buffer(Buffer::other_activations), forms, most(rows), heads, columns);
    gpu_.prepare({queries, nullptr, product.rows, product.input, heads, stride, columns}, most(rows));
    gpu_.multiply(product, most(rows), heads);
    absorbed_ = {{matrix.output, nullptr, matrix.rows, matrix.rows},
                 {queries + columns, nullptr, stride, stride - columns},
                 heads};
}

void Lowering::attend(const Op& op) {
    const LaunchShape& shape = inputs_.shape();
    const int kv_heads = static_cast<int>(program_.kv_heads);
    const int heads = kv_heads * inputs_.group();
    const int value_size = static_cast<int>(config_.attended_size());
    const auto part = [&](Value value, int64_t size) {
        return HeadPart{workspace_.floats({value}),
                        std::exchange(head_norms_[static_cast<size_t>(value)], nullptr),
                        static_cast<int>(size), static_cast<int>(size)};
    };
    StoreHeads store{.query_output = workspace_.buffer(Buffer::stored_queries).at<uint16_t>(),
                     .cache = resident_.cache(op.index),
                     .places = inputs_.on_device<Place>(inputs_.layout().places),
                     .rows = count_of(Rows::all),
                     .frequencies = workspace_.buffer(Buffer::frequencies).at<uint64_t>(),
                     .magnitude = resident_.rope_magnitude,
                     .epsilon = config_.norm_epsilon,
                     .adjacent_pairs = config_.architecture->rope_pairs != RopePairs::halves};
    store.keys = {{}, part(Value::key, config_.rotated_size()), kv_heads};
    if (config_.is_latent()) {
        store.queries = absorbed_;
        store.keys.plain = part(Value::value, value_size);
    } else {
        store.queries = {{}, part(Value::query, config_.head_size), heads};
        store.values = {part(Value::value, value_size), {}, kv_heads};
    }
    gpu_.store_heads(store, shape.tokens);

    float* results = workspace_.buffer(Buffer::split_results).at<float>();
    float* log_sums = workspace_.buffer(Buffer::log_sums).at<float>();
    gpu_.attend(
        {store.query_output, store.cache, store.places, inputs_.on_device<QueryTile>(inputs_.layout().tiles),
         results, log_sums, inputs_.group(), value_size, shape.tile_rows, 0, config_.score_scale()},
        shape.tiles, kv_heads);

    Operand attended = op.output;
    const int* kept = nullptr;
    if (take(Kind::keep_outputs) != nullptr) {
        pending_.stream_rows = kept = inputs_.on_device(inputs_.layout().output_rows);
        attended = take(Kind::keep_outputs)->output;
    }
    const int rows_per_token = config_.is_latent() ? heads : 1;
    const Input& next = announce(attended, rows_per_token);
    gpu_.merge_splits({results, log_sums, store.places, nullptr, count_of(attended.rows), kept,
                       next.activations, heads, rows_per_token, value_size, next.lead},
                      most(attended.rows));
}

Routes Lowering::routes_of(Rows rows) const {
    return {workspace_.floats(program_.routes(rows)),
            static_cast<int>(program_.active_experts),
            {static_cast<int>(program_.experts.begin), static_cast<int>(program_.experts.end)}};
}

void Lowering::route(const Op& op) {
    const ExpertConfig& experts = config_.experts;
    gpu_.route({workspace_.floats(op.input), op.index < 0 ? nullptr : resident_.vector(op.index),
                workspace_.floats(op.output), count_of(op.input.rows), static_cast<int>(experts.count),
                static_cast<int>(experts.active), static_cast<int>(experts.groups),
                static_cast<int>(experts.active_groups), experts.sigmoid, experts.normalized, experts.scale},
               most(op.input.rows));
}

// Each visit leaves a row of its own, and whatever takes the term weighs and adds those.
void Lowering::experts(const Op& op) {
    const int64_t rows = most(op.input.rows);
    const Routes routes = routes_of(op.input.rows);
    Product down{.matrices = {resident_.matrix(op.index + 2)},
                 .rows = count_of(op.input.rows),
                 .routes = routes,
                 .visits_per_input = 1};
    down.matrices[0].output = workspace_.buffer(Buffer::expert_results).at<float>();
    Forms forms;
    forms.add(down.matrices[0].type);
    down.input = lay_out_activations(workspace_.buffer(Buffer::other_activations), forms, rows, routes.active,
                                     program_.slices[op.index + 2].inputs());
    if (rows > most_vector_rows) {
        const GroupVisits grouping{
            routes, down.rows, workspace_.buffer(Buffer::jobs).at<Job>(),
            workspace_.buffer(Buffer::visits).at<int>(),
            static_cast<int>(most_jobs(rows * routes.active, program_.experts.size()))};
        gpu_.group_visits(grouping);
        down.jobs = grouping.jobs;
        down.visits = grouping.visits;
    }
    gpu_.multiply({{resident_.matrix(op.index), resident_.matrix(op.index + 1)},
                   input_of(op.input),
                   down.input,
                   down.rows,
                   down.jobs,
                   down.visits,
                   routes,
                   routes.active,
                   static_cast<int>(program_.leading_zeros(op))},
                  rows);
    gpu_.multiply(down, rows);
    pending_.term.results = down.matrices[0].output;
    pending_.term.routes = routes;
}

// The term is known from the products that made it. Only the shared experts' comes as another value.
void Lowering::add(const Op& op) {
    if (op.input.value != Value::partial) pending_.term.dense = workspace_.floats(op.input);
    if (op.output.value == Value::partial) return;
    pending_.updated = workspace_.floats(op.output);
    if (const Op* bias = take(Kind::add_bias)) pending_.bias = resident_.vector(bias->index);
}

}  // namespace inspan::cuda
