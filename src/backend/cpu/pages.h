// A large block of zeroed host memory, which takes up room only where it has been written.
#pragma once

#include <cstddef>
#include <span>

#include "base/units.h"

namespace inspan {

class Pages {
public:
    // Huge pages speed up streaming reads, but make every first write cost 2 MiB.
    enum class Size { small, huge };

    Pages(Bytes bytes, Size size);
    ~Pages();
    Pages(const Pages&) = delete;
    Pages& operator=(const Pages&) = delete;

    // For what is written from now on.
    void advise(Size size) const;
    // Turns the small pages that have these bytes into huge ones, if the system can.
    static void join(std::span<std::byte> written);

    std::byte* data() const { return data_; }
    // Hands out the next part, 64-byte aligned. The constructor's `bytes` must allow for that.
    std::byte* take(Bytes bytes);

private:
    std::byte* data_;
    Bytes bytes_;
    Bytes taken_ = 0;
};

}  // namespace inspan
