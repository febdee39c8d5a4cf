#include "server/api_error.h"

#include "base/error.h"

namespace inspan {

OrderedJson ApiError::body() const {
    const auto or_null = [](const std::string& text) {
        return text.empty() ? OrderedJson() : OrderedJson(text);
    };
    const char* type = status_ >= 500   ? "server_error"
                       : status_ == 429 ? "rate_limit_error"
                                        : "invalid_request_error";
    return {
        {"error",
         {{"message", what()}, {"type", type}, {"param", or_null(parameter_)}, {"code", or_null(code_)}}}};
}

ApiError current_api_error() {
    try {
        throw;
    } catch (const ApiError& error) {
        return error;
    } catch (const Error& error) {
        return {error.code() == ExitCode::bad_input ? 400 : 500, error.what()};
    } catch (const std::exception& error) {
        return {500, error.what()};
    }
}

}  // namespace inspan
