// Preloaded, this makes lavapipe's devices pass for ggml's CUDA ones, at the emulator's addresses and with an
// all-reduce of their own. GGML_STAND_IN_LOG names a file that gets a line for each call that matters, and
// GGML_STAND_IN makes graphs do nothing, in a "slow" or an "instant" way.
#include <dlfcn.h>
#include <fcntl.h>
#include <ggml-backend.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#define REAL(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_NEXT, #name))

namespace {

std::string variable(const char* name) {
    const char* value = std::getenv(name);
    return value == nullptr ? "" : value;
}

void log_call(const std::string& text) {
    static const int file =
        open(variable("GGML_STAND_IN_LOG").c_str(), O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
    if (file >= 0) dprintf(file, "%d %s\n", getpid(), text.c_str());
}

// The calls that make ggml's CUDA backend open a context.
void log_context(ggml_backend_dev_t device) {
    log_call(std::string("context ") + ggml_backend_dev_name(device));
}

// -1 for a device that is not lavapipe's.
int ordinal_of(ggml_backend_dev_t device) {
    const std::string name = REAL(ggml_backend_dev_name)(device);
    return name.starts_with("Vulkan") ? std::stoi(name.substr(6)) : -1;
}

using Backends = std::vector<ggml_backend_t>;

void* start_sums(ggml_backend_t* backends, size_t count) {
    return count == 2 ? new Backends(backends, backends + count) : nullptr;
}

void end_sums(void* backends) {
    delete static_cast<Backends*>(backends);
}

// Like a ggml that was built with NCCL, this takes bf16 only if it is told to use its own kernels.
bool sum_tensors(void* backends, ggml_tensor** tensors) {
    const bool is_narrow = tensors[0]->type == GGML_TYPE_BF16;
    if (is_narrow && variable("GGML_CUDA_ALLREDUCE") != "internal") std::abort();
    log_call(std::string("sum ") + ggml_type_name(tensors[0]->type));
    const int64_t count = ggml_nelements(tensors[0]);
    std::vector<float> total(count), term(count);
    std::vector<ggml_bf16_t> narrow(count);
    const auto bytes_of = [&](std::vector<float>& values) {
        return is_narrow ? static_cast<void*>(narrow.data()) : values.data();
    };
    for (int member = 0; member < 2; ++member) {
        REAL(ggml_backend_synchronize)(static_cast<Backends*>(backends)->at(member));
        ggml_backend_tensor_get(tensors[member], bytes_of(term), 0, ggml_nbytes(tensors[member]));
        if (is_narrow) ggml_bf16_to_fp32_row(narrow.data(), term.data(), count);
        for (int64_t i = 0; i < count; ++i) total[i] += term[i];
    }
    if (is_narrow) ggml_fp32_to_bf16_row(total.data(), narrow.data(), count);
    for (int member = 0; member < 2; ++member)
        ggml_backend_tensor_set(tensors[member], bytes_of(total), 0, ggml_nbytes(tensors[member]));
    return true;
}

}  // namespace

const char* ggml_backend_dev_name(ggml_backend_dev_t device) {
    constexpr std::array names{"CUDA0", "CUDA1", "CUDA2", "CUDA3"};
    return ordinal_of(device) < 0 ? REAL(ggml_backend_dev_name)(device) : names.at(ordinal_of(device));
}

void ggml_backend_dev_get_props(ggml_backend_dev_t device, ggml_backend_dev_props* props) {
    constexpr std::array ids{"00e0:01:00.0", "00e0:02:00.0", "00e0:03:00.0", "00e0:04:00.0"};
    REAL(ggml_backend_dev_get_props)(device, props);
    if (ordinal_of(device) < 0) return;
    props->device_id = ids.at(ordinal_of(device));
    log_context(device);
}

void ggml_backend_dev_memory(ggml_backend_dev_t device, size_t* free, size_t* total) {
    log_context(device);
    REAL(ggml_backend_dev_memory)(device, free, total);
}

ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t device, const char* params) {
    log_context(device);
    return REAL(ggml_backend_dev_init)(device, params);
}

void* ggml_backend_reg_get_proc_address(ggml_backend_reg_t reg, const char* name) {
    const std::string_view wanted = name;
    if (wanted == "ggml_backend_comm_init") return reinterpret_cast<void*>(start_sums);
    if (wanted == "ggml_backend_comm_free") return reinterpret_cast<void*>(end_sums);
    if (wanted == "ggml_backend_comm_allreduce_tensor") return reinterpret_cast<void*>(sum_tensors);
    return REAL(ggml_backend_reg_get_proc_address)(reg, name);
}

void ggml_backend_synchronize(ggml_backend_t backend) {
    log_call("wait");
    REAL(ggml_backend_synchronize)(backend);
}

ggml_status ggml_backend_graph_compute(ggml_backend_t backend, ggml_cgraph* cgraph) {
    const std::string speed = variable("GGML_STAND_IN");
    if (speed == "slow") usleep(50'000);
    return speed.empty() ? REAL(ggml_backend_graph_compute)(backend, cgraph) : GGML_STATUS_SUCCESS;
}
