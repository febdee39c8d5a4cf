// An error that a client gets.
#pragma once

#include <stdexcept>

#include "base/ordered_json.h"

namespace inspan {

class ApiError : public std::runtime_error {
public:
    ApiError(int status, const std::string& message, std::string code = "", std::string parameter = "")
        : std::runtime_error(message),
          status_(status),
          code_(std::move(code)),
          parameter_(std::move(parameter)) {}

    int status() const { return status_; }
    // Either may be empty. Unlike the message, the code never quotes the request.
    const std::string& code() const { return code_; }
    const std::string& parameter() const { return parameter_; }

    // In the shape of OpenAI's.
    OrderedJson body() const;

private:
    int status_;
    std::string code_;
    std::string parameter_;
};

// The exception that is being handled, as a client is told of it.
ApiError current_api_error();

}  // namespace inspan
