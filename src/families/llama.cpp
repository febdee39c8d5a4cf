// Llama 2 and 3, Mistral and Mixtral.
#include "base/strings.h"
#include "families/family.h"

namespace inspan {
namespace {

void build_llama(Builder& model) {
    usual_decoder(model, {model, RopePairs::adjacent}, {routing_of(model.settings, {.normalized = true})});
}

void read_llama_config(Settings& settings) {
    keep_within_window(settings, lower(settings.config().text("model_type", "")) != "llama");
}

}  // namespace

std::vector<Family> llama_families() {
    return {{"llama", {"llama", "mistral", "mixtral"}, build_llama, "{}", read_llama_config}};
}

}  // namespace inspan
