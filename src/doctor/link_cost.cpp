// What a machine's narrow links cost a model, by the planner's prediction.
#include "base/error.h"
#include "base/strings.h"
#include "doctor/hardware.h"
#include "planner/search.h"

namespace inspan::doctor {
namespace {

std::string speeds(const Candidate& candidate) {
    return fmt::format("{} tok/s of prompt and {} of output", format_figure(candidate.estimate.prefill_tok_s),
                       format_figure(candidate.estimate.decode_tok_s));
}

// Empty if the model does not fit.
std::string cost_to(const ModelSpec& spec, const std::string& name, const Topology& now,
                    const Topology& wide) {
    const Engine engine = engine_named("inspan");
    Demand demand{.dp = 1};
    demand.context = default_context(spec, demand.workload.prompt_tokens + demand.workload.output_tokens);
    const std::vector<Candidate> candidates = search({spec, now, engine}, demand);
    if (!candidates.front().fits()) return "";
    const auto by_tp = [](const Candidate& candidate) {
        return candidate.fits() ? candidate.layout.plan.tp() : 0;
    };
    const Candidate& tensor = *std::ranges::max_element(candidates, {}, by_tp);
    const Plan& plan = tensor.layout.plan;
    std::string text =
        fmt::format("Predicted for {} with --tp {}: {}, against {} with full links.", name, plan.tp(),
                    speeds(tensor), speeds(evaluate({spec, wide, engine}, demand, plan)));
    if (const Candidate& best = candidates.front(); &best != &tensor)
        text += fmt::format(" The best split here is --tp {} --pp {}: {}.", best.layout.plan.tp(),
                            best.layout.plan.pp(), speeds(best));
    return text;
}

std::string cost_of_links(const Facts& facts, const std::optional<ModelOutline>& model) {
    const HardwareCatalog catalog;
    std::vector<Card> cards = distinct_cards(facts);
    if (cards.empty() || cards.size() > 16) return "";
    std::string assumed;
    if (cards.size() == 1) {
        cards.push_back(cards.front());
        assumed = " This takes two such cards.";
    }
    bool stands_in = false;
    const auto look_up = [&](const Card& card) {
        try {
            return catalog.gpu(catalog_name(card.name()));
        } catch (const Error&) {
            stands_in = true;
            return catalog.gpu("RTX 3090");
        }
    };
    const Topology now = topology_of_cards(catalog, facts, cards, look_up);
    Topology wide = now;
    for (size_t i = 0; i < cards.size(); ++i) {
        DeviceSpec& device = wide.devices[i];
        if (const Link usual = look_up(cards[i]).link; usual.bandwidth() > device.link.bandwidth())
            device.link.up = device.link.down = usual.up;
        device.uplink.clear();
    }
    if (stands_in) assumed += " An RTX 3090 stands in for a GPU that is unnamed or not in the catalog.";
    if (model) {
        const std::string text = cost_to(model->spec, model->spec.name, now, wide);
        return text.empty() ? model->spec.name + " does not fit in these GPUs." : text + assumed;
    }
    for (const char* name : {"DeepSeek-R1-Distill-Llama-70B", "Qwen3-32B", "Llama-3.1-8B"}) {
        const std::string text =
            cost_to(outline_catalog_model(name, "Q4_K_M").spec, fmt::format("{} in Q4_K_M", name), now, wide);
        if (!text.empty()) return text + assumed;
    }
    return "";
}

}  // namespace

void price_links(std::vector<Finding>& findings, const Facts& facts,
                 const std::optional<ModelOutline>& model) {
    const auto about_link = std::ranges::find_if(findings, [](const Finding& finding) {
        return finding.id == "pcie-link-narrow" || finding.id == "gpu-behind-chipset" ||
               (finding.id == "pcie-link-slow" && finding.severity != Severity::info);
    });
    if (about_link == findings.end()) return;
    try {
        about_link->cost = cost_of_links(facts, model);
    } catch (const Error& error) {
        // The diagnosis stands without its price.
        about_link->cost = fmt::format("The planner cannot price this: {}", error.what());
    }
}

}  // namespace inspan::doctor
