// Makes the dynamic loader take the emulator for NVIDIA's libraries. An installed inspan finds the real ones
// by its RPATH, which comes before LD_LIBRARY_PATH; only an auditor (man rtld-audit) is asked sooner.
//
// Every process under the emulator loads this, so it uses no library, not even libc.
#include <link.h>

namespace {

bool is_same(const char* left, const char* right) {
    for (; *left == *right; ++left, ++right) {
        if (*left == 0) return true;
    }
    return false;
}

}  // namespace

extern "C" unsigned la_version(unsigned version) {
    return version;
}

extern "C" char* la_objsearch(const char* name, uintptr_t*, unsigned) {
    const bool emulated =
        is_same(name, "libcuda.so.1") || is_same(name, "libcublas.so.12") || is_same(name, "libnccl.so.2");
    return const_cast<char*>(emulated ? EMULATOR_LIBRARY : name);
}
