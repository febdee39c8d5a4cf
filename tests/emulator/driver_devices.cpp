// The driver's functions for starting, devices and contexts.
#include <pthread.h>

#include <algorithm>
#include <utility>

#include "allocations.h"
#include "calls.h"
#include "counts.h"
#include "hooks.h"
#include "settings.h"
#include "signals.h"

namespace inspan::emulator {
namespace {

struct PrimaryContext {
    std::shared_ptr<Context> context;
};

using Contexts = Handles<CUcontext, PrimaryContext>;

bool is_initialised = false;
bool was_forked = false;
std::array<CUcontext, most_devices> primary_contexts{};
// Held while a context is made or released, since releasing lets go of the driver's lock halfway.
std::mutex primary_mutex;
thread_local CUcontext current_handle = nullptr;

void require_initialised() {
    require(is_initialised, CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded");
}

// The machine's own number for it.
int find_device(CUdevice ordinal) {
    require_initialised();
    if (ordinal < 0 || ordinal >= std::ssize(settings().visible)) throw Error{CUDA_ERROR_INVALID_DEVICE, ""};
    return settings().visible[ordinal];
}

std::shared_ptr<Context> find_context(CUcontext handle) {
    require_initialised();
    const auto found = Contexts::all().find(handle);
    require(handle != nullptr, CUDA_ERROR_INVALID_CONTEXT, "no context is current on this thread");
    require(found != Contexts::all().end(), CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context has been released");
    return found->second->context;
}

void copy_text(char* target, int room, const std::string& text) {
    require(target != nullptr && room > 0, CUDA_ERROR_INVALID_VALUE, "there is no room for the text");
    target[text.copy(target, room - 1)] = '\0';
}

int attribute_value(CUdevice_attribute attribute) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return settings().architecture / 10;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return settings().architecture % 10;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 4;
        case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
            return static_cast<int>(settings().most_shared_bytes);
        case CU_DEVICE_ATTRIBUTE_INTEGRATED: return 0;
        default:
            throw Error{CUDA_ERROR_INVALID_VALUE,
                        std::format("attribute {} is not emulated", static_cast<int>(attribute))};
    }
}

const char* status_text(CUresult status) {
    switch (status) {
        case CUDA_SUCCESS: return "no error";
        case CUDA_ERROR_INVALID_VALUE: return "invalid argument";
        case CUDA_ERROR_OUT_OF_MEMORY: return "out of memory";
        case CUDA_ERROR_NOT_INITIALIZED: return "initialization error";
        case CUDA_ERROR_NO_DEVICE: return "no CUDA-capable device is detected";
        case CUDA_ERROR_INVALID_DEVICE: return "invalid device ordinal";
        case CUDA_ERROR_INVALID_CONTEXT: return "invalid device context";
        case CUDA_ERROR_NO_BINARY_FOR_GPU: return "no kernel image is available for execution on the device";
        case CUDA_ERROR_PEER_ACCESS_UNSUPPORTED:
            return "peer access is not supported between these two devices";
        case CUDA_ERROR_FILE_NOT_FOUND: return "file not found";
        case CUDA_ERROR_INVALID_HANDLE: return "invalid resource handle";
        case CUDA_ERROR_ILLEGAL_STATE: return "the operation cannot be performed in the present state";
        case CUDA_ERROR_NOT_FOUND: return "named symbol not found";
        case CUDA_ERROR_ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
        case CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: return "peer access is already enabled";
        case CUDA_ERROR_CONTEXT_IS_DESTROYED: return "context is destroyed";
        case CUDA_ERROR_MISALIGNED_ADDRESS: return "misaligned address";
        case CUDA_ERROR_LAUNCH_FAILED: return "unspecified launch failure";
        case CUDA_ERROR_NOT_SUPPORTED: return "operation not supported";
        case CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED: return "operation not permitted when stream is capturing";
        case CUDA_ERROR_STREAM_CAPTURE_INVALIDATED:
            return "operation failed due to a previous error during capture";
        case CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD: return "the capture was begun in another thread";
        default: return nullptr;
    }
}

}  // namespace

CUresult call(const char* name, const std::function<void(Lock&)>& body) {
    try {
        // Before the lock, which a thread of the parent may have held.
        require(!was_forked, CUDA_ERROR_NOT_INITIALIZED, "CUDA does not survive a fork");
        Lock lock(driver_mutex());
        body(lock);
        return CUDA_SUCCESS;
    } catch (const Error& error) {
        report(name, error);
        return error.status;
    }
}

std::shared_ptr<Context> current_context() {
    std::shared_ptr<Context> context = find_context(current_handle);
    if (context->error != CUDA_SUCCESS) throw Error{context->error, ""};
    return context;
}

}  // namespace inspan::emulator

using namespace inspan::emulator;

const char* inspan_emulator_counts() {
    thread_local std::string text;
    text = counts_as_json();
    return text.c_str();
}

int inspan_emulator_read_settings() {
    return call(__func__, [](Lock&) { read_settings(); });
}

CUresult cuInit(unsigned flags) {
    return call(__func__, [&](Lock&) {
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        if (Contexts::all().empty()) read_settings();
        if (settings().visible.empty()) throw Error{CUDA_ERROR_NO_DEVICE, ""};
        if (is_initialised) return;
        // Reserves the address space now, so that the signal handler never has to.
        bytes_held(0);
        catch_illegal_accesses();
        pthread_atfork(nullptr, nullptr, [] { was_forked = true; });
        is_initialised = true;
    });
}

CUresult cuDriverGetVersion(int* version) {
    *version = CUDA_VERSION;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult status, const char** text) {
    *text = status_text(status);
    return *text == nullptr ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    return call(__func__, [&](Lock&) {
        require_initialised();
        *count = static_cast<int>(settings().visible.size());
    });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return call(__func__, [&](Lock&) {
        find_device(ordinal);
        *device = ordinal;
    });
}

CUresult cuDeviceGetName(char* name, int room, CUdevice device) {
    return call(__func__, [&](Lock&) {
        find_device(device);
        copy_text(name, room, settings().model);
    });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    return call(__func__, [&](Lock&) {
        find_device(device);
        *value = attribute_value(attribute);
    });
}

// The domain is one that no real machine is likely to have.
CUresult cuDeviceGetPCIBusId(char* id, int room, CUdevice device) {
    return call(__func__, [&](Lock&) {
        copy_text(id, room, std::format("00E0:{:02X}:00.0", find_device(device) + 1));
    });
}

CUresult cuDeviceCanAccessPeer(int* can_access, CUdevice device, CUdevice peer) {
    return call(__func__, [&](Lock&) {
        *can_access = find_device(device) != find_device(peer) && settings().has_peers;
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    const std::lock_guard in_turn(primary_mutex);
    return call(__func__, [&](Lock&) {
        const int own = find_device(device);
        CUcontext& handle = primary_contexts.at(own);
        if (handle == nullptr) handle = Contexts::add(std::make_shared<PrimaryContext>(open_context(own)));
        ++find_context(handle)->references;
        *context = handle;
    });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
    const std::lock_guard in_turn(primary_mutex);
    return call(__func__, [&](Lock& lock) {
        CUcontext& handle = primary_contexts.at(find_device(device));
        require(handle != nullptr, CUDA_ERROR_INVALID_CONTEXT, "the context has not been retained");
        const std::shared_ptr<Context> context = find_context(handle);
        if (--context->references > 0) return;
        Contexts::all().erase(std::exchange(handle, nullptr));
        for (const auto& [other_handle, other] : Contexts::all())
            other->context->peers.erase(context->device);
        close_context(*context, lock);
        deallocate_all(context->device);
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return call(__func__, [&](Lock&) {
        require_initialised();
        if (context != nullptr) find_context(context);
        current_handle = context;
    });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    return call(__func__, [&](Lock&) {
        const std::shared_ptr<Context> own = current_context(), other = find_context(peer);
        require(flags == 0, CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
        require(own != other, CUDA_ERROR_INVALID_DEVICE, "a device is not its own peer");
        if (!settings().has_peers) throw Error{CUDA_ERROR_PEER_ACCESS_UNSUPPORTED, ""};
        if (!own->peers.insert(other->device).second) throw Error{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, ""};
    });
}
