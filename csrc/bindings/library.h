// What the operator library says about itself.
#pragma once

extern "C" {
__attribute__((visibility("default"))) const char* treeattn_library_path();
__attribute__((visibility("default"))) bool treeattn_cuda_built();
__attribute__((visibility("default"))) const char* treeattn_cuda_problem();
}
