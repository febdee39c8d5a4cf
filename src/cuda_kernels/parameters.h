// What the kernels take. All pointers are to memory that the device can reach.
//
// Whatever changes from step to step is behind a pointer, so that a captured step can be replayed. `rows`
// points to the number of rows that are real; the grid may have more.
#pragma once

#include "cuda_kernels/layout.h"

namespace inspan::cuda {

// Activations are multiplied by this before they become halves, since real ones can overflow those.
constexpr float half_scale = 1.0F / 16;

struct alignas(16) GroupScale {
    float step;
    float sum;  // of the rounded values
    float half_sums[2];
};

// The input of products, in the forms that their kernels read. Those that are null are not written.
struct Activations {
    float* floats;  // for a few rows by float weights
    int8_t* bytes;  // for a few rows by quantised weights, along with
    GroupScale* scales;
    uint16_t* halves;  // for tensor cores
    int stride;        // whole groups, with zeros where the row has no values
};

// Writes rows of floats, or silu(source) × up, as activations, after `lead` zeros.
struct Prepare {
    const float* source;
    const float* up;
    const int* rows;
    Activations output;
    int rows_per_token;
    int source_stride;
    int width;
    int lead;
};
constexpr int row_threads = 128;  // of a kernel that takes four values of a row for each thread

struct AddBias {
    float* values;
    const float* bias;
    int width;
};

// Products

struct Matrix {
    const uint8_t* data;
    int64_t bytes;  // from one expert's or head's matrix to the next
    const float* bias;
    float* output;  // rows of `rows` floats
    int rows;
    WeightType type;
};

struct ExpertRange {
    int begin;
    int end;
};

// A token's row of routes has the numbers of `active` experts, and then their weights. Its use of the expert
// in one of those slots is the visit token × active + slot.
struct Routes {
    const float* table;
    int active;
    ExpertRange held;
};

// Visits to one expert, which lie together in a list.
struct Job {
    int matrix;
    int first;
    int count;
};

// The grid is (jobs, panels, heads). With `jobs`, each is one of those; with only `routes`, one visit;
// otherwise the next few rows, of which each head has its own input and output.
struct Product {
    Matrix matrices[3];  // their panels follow each other; those that are not used have no rows
    Activations input;
    // If it has a stride, it gets silu(matrices[0]) × matrices[1], after `lead` zeros. The grid's panels are
    // then its groups.
    Activations gated;
    const int* rows;
    const Job* jobs;
    const int* visits;
    Routes routes;
    int visits_per_input;
    int lead;
    int block_rows;  // 32, or with no gate from 8 to 256. The launch chooses it.
};
constexpr int product_warps = 8;
constexpr int most_vector_rows = 8;  // that the matrix-vector kernels take
constexpr int batch_rows = 32;       // of a job for the tensor cores
constexpr int staged_stride = group_values + 8;
constexpr int batch_shared_bytes = product_warps * (panel_rows + batch_rows) * staged_stride * 2;

// Unpacks whole panels into rows of halves. The grid is (panels, parts of a row).
struct Widen {
    const uint8_t* data;
    uint16_t* output;
    int stride;
    WeightType type;
};

// Turns what cuBLAS has summed in halves into floats. The grid is (rows, parts of a row).
struct WidenResults {
    const uint16_t* halves;
    float* output;
    int stride;
    int output_stride;
    int width;
};

// Attention

constexpr int cache_page_cells = 256;

// One layer of the KV pool. In a page, each head has its cells together: as halves, or as bytes followed by a
// half for each group.
struct Cache {
    uint8_t* keys;
    uint8_t* values;  // null if they are the start of the keys
    int64_t page_bytes;
    const int* page_table;
    int head_size;
    int quantised;
};

struct Place {
    int position;
    int first_page;  // where the token's sequence starts in the page table
    // Its positions are attended to in parts, each of which leaves a result.
    int first_result;
    int splits;
};

struct HeadPart {
    const float* values;
    const float* norm;  // the weight of an RMS norm, or null
    int stride;         // from one head to the next
    int size;
};

// Each is a part that stays as it is, and then one that is rotated.
struct Heads {
    HeadPart plain;
    HeadPart rotated;
    int count;  // for each token
};

// Normalises and rotates heads, and stores them for attention. The grid is (tokens, heads ÷ warps).
struct StoreHeads {
    Heads queries;
    Heads keys;
    Heads values;
    uint16_t* query_output;  // each head is padded to a multiple of 16
    Cache cache;
    const Place* places;
    const int* rows;
    const uint64_t* frequencies;  // of each pair, in 2⁻⁶⁴ turns for a position
    float magnitude;
    float epsilon;
    int adjacent_pairs;
};

// Queries of one sequence that attend together, to one part of its positions. They are numbered token × group
// + head within the group.
struct QueryTile {
    int first;
    int count;
    int split;
};

// The grid is (tiles, KV heads). Results, and their log-sum-exps, lie at [result][head].
struct Attention {
    const uint16_t* queries;
    Cache cache;
    const Place* places;
    const QueryTile* tiles;
    float* results;
    float* log_sums;
    int group;
    int value_size;
    int tile_rows;       // 16, 32 or 64
    int tile_positions;  // likewise
    float scale;
};
constexpr int attention_warps = 8;
constexpr int sum_tiles_per_warp = 4;
constexpr int split_positions = 64;  // a split has a multiple of this many

// Where an attention block keeps what, in bytes of shared memory. The queries come first.
struct AttentionMemory {
    int stride;       // of queries, keys and values
    int depth_parts;  // warps that share a tile of scores
    int keys, scores, weights, factors, end;

    constexpr AttentionMemory(int head_size, int rows, int positions)
        : stride((head_size + 15) / 16 * 16 + 8),
          depth_parts((attention_warps * 256 + rows * positions - 1) / (rows * positions)),
          keys(rows * stride * 2),
          scores(keys + positions * stride * 2),
          weights(scores + depth_parts * rows * (positions + 4) * 4),
          factors(weights + rows * (positions + 8) * 2),
          end(factors + rows * 16 * 4) {}
};

// Joins attention's splits into activations. The grid is (output rows, parts of a row).
struct MergeSplits {
    const float* results;
    const float* log_sums;
    const Place* places;
    float* merged_log_sums;  // [token][head], or null
    const int* rows;
    const int* source_rows;  // or null for the same
    Activations output;
    int heads;
    int rows_per_token;  // 1, or one for each head
    int value_size;
    int lead;
};

// Experts

struct Route {
    const float* logits;
    const float* bias;
    float* routes;
    const int* rows;
    int experts;
    int active;
    int groups;
    int active_groups;
    int sigmoid;
    int normalized;
    float scale;
};
constexpr int route_threads = 256;

// Sorts the visits to the held experts into jobs. Those that are left over are empty.
struct GroupVisits {
    Routes routes;
    const int* rows;
    Job* jobs;
    int* visits;
    int jobs_size;
};

constexpr int64_t most_jobs(int64_t visits, int64_t experts) {
    return visits / batch_rows + (visits < experts ? visits : experts);
}

// Sums

constexpr int most_members = 8;
constexpr int sum_threads = 1024;
// Before a mailbox's rows, each block has a flag.
constexpr int most_waiting_blocks = 32;
constexpr int flag_bytes = 256;

// A rank's term of a sum: a row of floats, the weighted results of its visits to experts, or both.
struct Term {
    const float* dense;
    const float* results;
    Routes routes;
};

// Rows that a rank writes for the members of its stage, and reads from them. Each mailbox has two slots, used
// in turn: a rank can start an exchange only after all have ended the one before the last.
struct Exchange {
    uint8_t* targets[most_members];  // or null
    const uint8_t* sources[most_members];
    uint32_t readers[most_members];  // of each target, a bit for each member
    ExpertRange experts[most_members];
    // The exchanges before this step. Null if events order the ranks, in which case there are no flags.
    const uint32_t* sequence;
    uint32_t* late;  // gets 1 + the member that missed the deadline
    uint64_t deadline_ns;
    int64_t slot_bytes;
    uint32_t index;   // within the step
    int blocks;       // the most that may wait: they must all be on the device at once
    int members;      // 0 for no exchange
    int value_bytes;  // 4, 2 for bf16, or 1 for bytes that are followed by a bf16 step for each group
    int row_bytes;
};

struct SendRows {
    Term term;
    Exchange exchange;
    Routes dispatched;      // if there is a table, it travels along, and decides who gets each row
    const int* owners;      // if not null, each row that has results goes to this member alone
    const int* stage_rows;  // where each row goes in the mailbox, or null for the same
    const int* rows;
    int width;
};

// Takes the rows that their owners sent. With `routes.table`, only those that visit the held experts.
struct CollectRows {
    Exchange exchange;
    float* routes;
    ExpertRange held;
    const int* owners;
    const int* rows;
    Activations output;
    int active;
    int width;
};

// updated = stream + the sum + bias, and normed = its RMS norm × weight. Every part may be missing.
struct AddNorm {
    Term term;
    Exchange exchange;
    Routes dispatched;      // if there is a table, only members that hold a row's experts have sent it
    const int* stage_rows;  // as in SendRows
    const float* stream;
    const int* stream_rows;  // or null for the same
    const float* bias;
    float* updated;
    const float* weight;
    float* plain;  // the normed rows once more, with no padding
    Activations normed;
    const int* rows;
    int width;
    int sends;  // whether the term goes through the exchange, or is added to what comes out of it
    float epsilon;
};

// Sampling

struct Adjustment {
    int token;
    float penalty;
    float offset;
};

struct FoundToken {
    int token;
    float logit;
};

struct Shortlist {
    uint64_t noise;
    float temperature;  // if not 0, tokens are ranked with Gumbel noise
    int size;
    int first_candidate;
    int first_adjustment;  // each is for another token
    int adjustments;
};

// Leaves the best candidates of each row, or a first one that is not finite if any logit is not.
struct FindCandidates {
    float* logits;
    const Shortlist* shortlists;
    const Adjustment* adjustments;
    FoundToken* candidates;
    const int* rows;
    int width;
    int first_token;
};
constexpr int candidate_threads = 512;
constexpr int most_candidates = candidate_threads;
constexpr int candidate_pool = 4 * most_candidates;
constexpr int candidate_shared_bytes = 8 * (candidate_pool + 2);

}  // namespace inspan::cuda
