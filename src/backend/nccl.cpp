// The declarations follow nccl.h 2.30. Its enums are ints, and 0 is success.
#include "backend/nccl.h"

#include <dlfcn.h>

#include "base/error.h"
#include "base/strings.h"

namespace inspan {
namespace {

void* nccl_library() {
    static void* const library =
        dlopen(environment("INSPAN_NCCL_LIBRARY", "libnccl.so.2").c_str(), RTLD_NOW | RTLD_GLOBAL);
    return library;
}

template <class Signature>
Signature* nccl_function(const char* name) {
    void* found = dlsym(nccl_library(), name);
    if (found == nullptr) throw failure("{} is missing from the NCCL library", name);
    return reinterpret_cast<Signature*>(found);
}

void check_nccl(int status, const char* what) {
    if (status == 0) return;
    throw failure("{} failed: {}; {}", what, nccl_function<const char*(int)>("ncclGetErrorString")(status),
                  nccl_function<const char*(void*)>("ncclGetLastError")(nullptr));
}

}  // namespace

bool Nccl::is_installed() {
    return nccl_library() != nullptr;
}

Nccl::Id Nccl::make_id() {
    Id id{};
    check_nccl(nccl_function<int(Id*)>("ncclGetUniqueId")(&id), "ncclGetUniqueId");
    return id;
}

Nccl::Nccl(const Id& id, int member, int members) {
    check_nccl(
        nccl_function<int(void**, int, Id, int)>("ncclCommInitRank")(&communicator_, members, id, member),
        "its start");
}

void Nccl::sum(void* values, int64_t count, Wire wire, void* stream) const {
    constexpr int floats = 7, brain_floats = 9, addition = 0;
    static const auto all_reduce =
        nccl_function<int(const void*, void*, size_t, int, int, void*, void*)>("ncclAllReduce");
    check_nccl(all_reduce(values, values, count, wire == Wire::f32 ? floats : brain_floats, addition,
                          communicator_, stream),
               "ncclAllReduce");
}

void Nccl::close() {
    check_nccl(nccl_function<int(void*)>("ncclCommDestroy")(std::exchange(communicator_, nullptr)),
               "ncclCommDestroy");
}

void Nccl::check_health() const {
    static const auto get_status = nccl_function<int(void*, int*)>("ncclCommGetAsyncError");
    int status = 0;
    check_nccl(get_status(communicator_, &status), "ncclCommGetAsyncError");
    check_nccl(status, "ncclAllReduce");
}

}  // namespace inspan
