// What torch asks of NVIDIA's management library: to count the cards, for expandable segments, and for the text of an
// out-of-memory error. Its header comes with no package that torch installs.
#include "device.h"

enum { SUCCESS = 0, NOT_SUPPORTED = 3 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = card.count, SUCCESS; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = CUDA_VERSION, SUCCESS; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { return *device = new_handle(), SUCCESS; }
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) { return *count = 0, SUCCESS; }
int nvmlDeviceGetGpuFabricInfoV(void *device, void *information) { return SUCCESS; }  // torch presets "not supported"
int nvmlDeviceGetNvLinkRemoteDeviceType(void *device, unsigned link, void *type) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void *device, unsigned link, void *information) { return NOT_SUPPORTED; }
