// The three calls of NVML that bench makes, for one GPU.
#include <cstring>

// The names are NVML's.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

unsigned long long stand_in_reasons = 0;

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetHandleByUUID(const char* uuid, void** device) {
  *device = &stand_in_reasons;
  return std::strcmp(uuid, "GPU-00112233-4455-6677-8899-aabbccddeeff") == 0 ? 0 : 6;
}

int nvmlDeviceGetCurrentClocksThrottleReasons(void* device, unsigned long long* reasons) {
  *reasons = *static_cast<unsigned long long*>(device);
  return 0;
}
}
// NOLINTEND(readability-identifier-naming)
