#include "hosts/timeout.h"

#include <future>
#include <thread>

namespace inspan {

std::optional<std::string> answer_within(double timeout_s, std::function<std::string()> ask) {
    std::packaged_task<std::string()> task(std::move(ask));
    std::future<std::string> answer = task.get_future();
    std::thread(std::move(task)).detach();
    if (answer.wait_for(std::chrono::duration<double>(timeout_s)) != std::future_status::ready)
        return std::nullopt;
    return answer.get();
}

}  // namespace inspan
