// What the emulator offers to tests in its own process, beside NVIDIA's functions. Find them with dlsym.
#pragma once

extern "C" {

// The counts so far as JSON, valid until the thread's next call.
const char* inspan_emulator_counts();

// Reads the INSPAN_EMULATOR_ variables again, which cuInit does only while no context exists. The devices
// must be idle. Returns 0, or else says on standard error what is wrong.
int inspan_emulator_read_settings();
}
