// NCCL's sum as work on a stream, with blocking communicators. Ranks meet in shared memory, so they may be
// threads or processes; two processes pass for two hosts. NCCL_STAND_IN chooses a fault.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <random>
#include <utility>

#include "allocations.h"
#include "calls.h"
#include "libraries.h"
#include "settings.h"

namespace inspan::emulator {
namespace {

constexpr int most_ranks = 64;
constexpr size_t piece_values = 64 << 10;
constexpr std::string_view id_prefix = "/inspan-emulator-";

// A sum goes piece by piece. A rank can be one piece ahead of another, but not two, so each has two places.
struct Mailbox {
    std::atomic<uint64_t> pieces_posted;
    std::atomic<int> process;
    int device;
    struct Piece {
        size_t whole_count;
        int type;
        std::array<float, piece_values> values;
    } pieces[2];
};

struct Clique {
    std::atomic<int> joined;
    std::array<Mailbox, most_ranks> mailboxes;
};

struct Communicator {
    std::shared_ptr<Context> context;
    std::shared_ptr<Clique> clique;
    int rank, ranks;
    Marker last_sum;
};

using Communicators = Handles<void*, Communicator>;

std::string& last_nccl_error() {
    static auto& text = *new std::string;
    return text;
}

bool has_fault(std::string_view name) {
    const char* fault = std::getenv("NCCL_STAND_IN");
    return fault != nullptr && fault == name;
}

float from_bfloat16(uint16_t bits) {
    return std::bit_cast<float>(uint32_t{bits} << 16);
}

uint16_t to_bfloat16(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

struct Sum {
    std::shared_ptr<Communicator> own;
    const std::byte* terms;
    std::byte* sums;
    size_t count;
    int type;
    bool spoils_last_value;
    size_t done = 0;
    bool is_posted = false;

    Progress operator()(Random&) {
        bool has_posted = false;
        while (done < count) {
            const size_t values = std::min(piece_values, count - done);
            if (!std::exchange(is_posted, true)) {
                post(values);
                has_posted = true;
            }
            const uint64_t posted = own->clique->mailboxes[own->rank].pieces_posted;
            for (int rank = 0; rank < own->ranks; ++rank) {
                if (own->clique->mailboxes[rank].pieces_posted < posted) return {false, has_posted};
            }
            add_up(values, (posted - 1) % 2);
            done += values;
            is_posted = false;
        }
        return {true, has_posted};
    }

    void post(size_t values) const {
        Mailbox& mailbox = own->clique->mailboxes[own->rank];
        Mailbox::Piece& piece = mailbox.pieces[mailbox.pieces_posted % 2];
        piece.whole_count = count;
        piece.type = type;
        for (size_t i = 0; i < values; ++i) {
            piece.values[i] = type == nccl_float32
                                  ? reinterpret_cast<const float*>(terms)[done + i]
                                  : from_bfloat16(reinterpret_cast<const uint16_t*>(terms)[done + i]);
        }
        ++mailbox.pieces_posted;
    }

    // Like NCCL's ring, this rounds after each term.
    void add_up(size_t values, size_t place) const {
        std::vector<float> total(values);
        for (int rank = 0; rank < own->ranks; ++rank) {
            const Mailbox::Piece& piece = own->clique->mailboxes[rank].pieces[place];
            require(piece.whole_count == count && piece.type == type, CUDA_ERROR_LAUNCH_FAILED,
                    "in ncclAllReduce, rank {} has {} values of type {}, and rank {} has {} of type {}",
                    own->rank, count, type, rank, piece.whole_count, piece.type);
            for (size_t i = 0; i < values; ++i) total[i] += piece.values[i];
            if (type == nccl_bfloat16) {
                for (float& value : total) value = from_bfloat16(to_bfloat16(value));
            }
        }
        if (spoils_last_value && done + values == count) total.back() += 1;
        if (type == nccl_float32) {
            std::ranges::copy(total, reinterpret_cast<float*>(sums) + done);
        } else {
            std::ranges::transform(total, reinterpret_cast<uint16_t*>(sums) + done, to_bfloat16);
        }
    }
};

std::shared_ptr<Clique> map_clique(const std::string& name) {
    const int file = shm_open(name.c_str(), O_RDWR | O_CREAT, 0600);
    void* const mapped = file >= 0 && ftruncate(file, sizeof(Clique)) == 0
                             ? mmap(nullptr, sizeof(Clique), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0)
                             : MAP_FAILED;
    if (file >= 0) close(file);
    require(mapped != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY, "cannot map the shared memory {}", name);
    return {static_cast<Clique*>(mapped), [](Clique* clique) { munmap(clique, sizeof(Clique)); }};
}

// Returns when all the ranks have come. The last of them removes the memory's name.
void join(Communicator& own, const std::string& name, Lock& lock) {
    lock.unlock();
    while (has_fault("start blocks")) std::this_thread::sleep_for(std::chrono::seconds(1));
    own.clique = map_clique(name);
    auto& mailboxes = own.clique->mailboxes;
    require(mailboxes[own.rank].process.exchange(getpid()) == 0, CUDA_ERROR_ILLEGAL_STATE,
            "rank {} has joined already", own.rank);
    mailboxes[own.rank].device = own.context->device;
    if (++own.clique->joined == own.ranks) shm_unlink(name.c_str());
    while (own.clique->joined < own.ranks) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    lock.lock();
    for (int rank = 0; rank < own.ranks; ++rank) {
        for (int other = 0; other < rank; ++other) {
            require(mailboxes[rank].process != mailboxes[other].process ||
                        mailboxes[rank].device != mailboxes[other].device,
                    CUDA_ERROR_ILLEGAL_STATE, "Duplicate GPU detected: ranks {} and {} are both on device {}",
                    other, rank, mailboxes[rank].device);
        }
    }
}

std::byte* operand_at(const Context& context, const void* address, size_t count, size_t size,
                      const char* what) {
    if (settings().adopts_tensors && !allocation_at(reinterpret_cast<uintptr_t>(address)))
        return static_cast<std::byte*>(const_cast<void*>(address));
    return own_device_memory(context, address, count * size, size, what);
}

int nccl_call(const char* name, const std::function<void(Lock&)>& body) {
    const CUresult status = call(name, [&](Lock& lock) {
        try {
            body(lock);
        } catch (const Error& error) {
            if (!lock.owns_lock()) lock.lock();
            last_nccl_error() = error.message;
            throw;
        }
    });
    switch (status) {
        case CUDA_SUCCESS: return 0;
        case CUDA_ERROR_OUT_OF_MEMORY: return nccl_system_error;
        case CUDA_ERROR_INVALID_VALUE:
        case CUDA_ERROR_INVALID_HANDLE: return nccl_invalid_argument;
        case CUDA_ERROR_ILLEGAL_STATE: return nccl_invalid_usage;
        default: return nccl_cuda_error;
    }
}

}  // namespace
}  // namespace inspan::emulator

using namespace inspan::emulator;

int ncclGetUniqueId(NcclId* id) {
    std::random_device entropy;
    *id = {};
    std::format("{}{}-{:x}{:x}", id_prefix, getpid(), entropy(), entropy())
        .copy(id->text, sizeof id->text - 1);
    return 0;
}

int ncclCommInitRank(void** handle, int ranks, NcclId id, int rank) {
    return nccl_call(__func__, [&](Lock& lock) {
        const auto own = std::make_shared<Communicator>(current_context(), nullptr, rank, ranks);
        forbid_during_capture();
        require(rank >= 0 && rank < ranks && ranks <= most_ranks, CUDA_ERROR_INVALID_VALUE,
                "there is no rank {} of {}", rank, ranks);
        const std::string name(id.text, strnlen(id.text, sizeof id.text));
        require(name.starts_with(id_prefix), CUDA_ERROR_INVALID_VALUE, "the id is not from ncclGetUniqueId");
        join(*own, name, lock);
        *handle = Communicators::add(own);
    });
}

int ncclCommDestroy(void* handle) {
    return nccl_call(__func__, [&](Lock&) { Communicators::remove(handle, "communicator"); });
}

int ncclAllReduce(const void* terms, void* sums, size_t count, int type, int operation, void* handle,
                  CUstream stream) {
    return nccl_call(__func__, [&](Lock&) {
        const std::shared_ptr<Communicator> own = Communicators::of_current_context(handle, "communicator");
        const std::shared_ptr<Stream> queue = find_stream(stream);
        require(operation == nccl_sum && (type == nccl_float32 || type == nccl_bfloat16),
                CUDA_ERROR_INVALID_VALUE, "only sums of ncclFloat32 and ncclBfloat16 are emulated");
        if (count == 0) return;
        const size_t size = type == nccl_float32 ? 4 : 2;
        const std::byte* const read = operand_at(*own->context, terms, count, size, "the input");
        std::byte* const written = operand_at(*own->context, sums, count, size, "the output");
        const bool spoils = has_fault("one large sum is wrong") && own->rank == 1 && count > 100000;
        Work work{Sum{own, read, written, count, type, spoils}, "ncclAllReduce"};
        if (has_fault("wrong sums") || has_fault("one rank errs") || has_fault("kernel hangs"))
            work.advance = [ends = !has_fault("kernel hangs")](Random&) { return Progress{ends, false}; };
        // NCCL runs a communicator's calls in order, even on different streams.
        if (!queue->capture) issue_wait(queue, own->last_sum);
        issue(queue, std::move(work));
        if (!queue->capture) own->last_sum = end_of(queue);
    });
}

int ncclCommGetAsyncError(void* handle, int* status) {
    return nccl_call(__func__, [&](Lock&) {
        const int rank = Communicators::of_any_context(handle, "communicator")->rank;
        *status = has_fault("one rank errs") && rank == 1 ? nccl_system_error : 0;
        if (*status != 0) last_nccl_error() = "as the test asked";
    });
}

const char* ncclGetErrorString(int status) {
    switch (status) {
        case 0: return "no error";
        case nccl_cuda_error: return "unhandled cuda error";
        case nccl_system_error: return "unhandled system error";
        case nccl_invalid_argument: return "invalid argument";
        case nccl_invalid_usage: return "invalid usage";
        default: return "unknown result code";
    }
}

const char* ncclGetLastError(void*) {
    thread_local std::string text;
    const Lock lock(driver_mutex());
    text = last_nccl_error();
    return text.c_str();
}
