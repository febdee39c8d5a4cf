// A plan placed on a topology: what each rank holds, and what each stage does and exchanges.
#pragma once

#include "planner/engines.h"
#include "planner/work.h"
#include "sharding/plan.h"
#include "topology/topology.h"

namespace inspan {

// What is being planned. All three must outlive anything made from them.
struct Setting {
    const ModelSpec& spec;
    const Topology& topology;
    const Engine& engine;

    bool runs_our_cuda(const DeviceSpec& device) const {
        return engine.is_inspan() && device.runs_our_cuda();
    }
};

struct RankMemory {
    Bytes weight_bytes = 0;
    Bytes kv_bytes = 0;
    Bytes activation_bytes = 0;
    Bytes overhead_bytes = 0;
    Bytes available_bytes = 0;  // the least among the replicas' devices in this place

    Bytes total_bytes() const { return weight_bytes + kv_bytes + activation_bytes + overhead_bytes; }
    Bytes shortfall() const { return total_bytes() - available_bytes; }
};

struct StageModel {
    struct Worker {
        const DeviceSpec* device;
        Work work;
    };

    std::vector<Worker> workers;   // each different pair of a device and a share, once
    bool spans_hosts = false;      // in any replica
    bool sums_on_devices = false;  // all run our CUDA kernels, each replica in one host
    Curve reduce;                  // of the slowest replica
    Curve handoff;                 // to the next stage
    // Where sequences are split, what one rank sends passes through host memory, unless it stays on the
    // devices, and a part of it then over the network.
    Curve staging;
    Curve network;
    double remote_part = 0;
};

// What an arena could keep on one rank, if its state took all spare memory.
struct StateRoom {
    double bytes;
    double cell_bytes;
    double slot_bytes;  // of a sequence's ring and recurrent state
};

struct Layout {
    Plan plan;
    std::vector<RankMemory> ranks;  // of one replica
    std::vector<StageModel> stages;
    std::vector<StateRoom> rooms;

    Bytes shortfall() const;  // of the fullest rank; 0 or less if all fit
    int64_t all_reduces_per_token() const;
    // Our CUDA backend keeps a step whole if it has a graph for it.
    bool runs_in_halves(size_t stage, double tokens) const;
    // The sequences of that length that a replica would have room for, if they could lie across arenas.
    double room_for(double tokens) const;
    // Likewise, as they really lie.
    int64_t pool_sequences(int64_t context) const {
        return static_cast<int64_t>(room_for(static_cast<double>(round_up(context, page_cells)))) /
               plan.arenas() * plan.arenas();
    }
    // The most cells that would fit.
    int64_t pool_cells() const;
};

// `caps` is empty, or has for each device the most that weights, cache and activations may take.
Layout lay_out(const Setting& setting, Plan plan, std::span<const Bytes> caps = {});

// Prices the same plan's exchanges on other links between the same devices.
void reconnect(Layout& layout, const Topology& topology);

// What the engine can use of a device for weights, cache and activations.
Bytes usable_bytes(const DeviceSpec& device, const Engine& engine);

}  // namespace inspan
