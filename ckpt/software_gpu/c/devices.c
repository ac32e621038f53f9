// The cards, their properties and the last error. environment.py describes the card in environment variables.
#include "device.h"

#include <dlfcn.h>
#include <stdarg.h>

Card card;
Counters software_gpu_counters;
int software_gpu_values;
__thread int current_device;
static __thread cudaError_t last_error, explained_error;
static __thread char explanation[MESSAGE];

static const char *setting(const char *name) {
  char full[64];
  snprintf(full, sizeof full, "CKPT_SOFTWARE_GPU_%s", name);
  return getenv(full) ?: "";
}

__attribute__((constructor)) static void read_settings(void) {
  snprintf(card.name, sizeof card.name, "%s", setting("NAME"));
  sscanf(setting("CAPABILITY"), "%d.%d", &card.major, &card.minor);
  card.processors = atoi(setting("PROCESSORS"));
  card.count = atoi(setting("COUNT"));
  card.memory = atoll(setting("MEMORY"));
  card.context = atoll(setting("CONTEXT"));
  const char *values = setting("VALUES");
  software_gpu_values = !strcmp(values, "all") ? ALL_VALUES : !strcmp(values, "small") ? SMALL_VALUES : NO_VALUES;
}

// The cards are all alike, so CUDA_VISIBLE_DEVICES can only lower their number. Its list ends at the first bad entry.
static int visible_count(void) {
  const char *entry = getenv("CUDA_VISIBLE_DEVICES");
  int count = 0;
  if (!entry) return card.count;
  for (char *end; count < card.count; entry = end + 1) {
    long index = strtol(entry, &end, 10);
    if (end == entry || index < 0 || index >= card.count) break;
    count++;
    if (*end != ',') break;
  }
  return count;
}

void *new_handle(void) {
  static uintptr_t last = 4096;
  return (void *)__atomic_add_fetch(&last, 64, __ATOMIC_RELAXED);
}

// --- Errors

cudaError_t fail(cudaError_t error, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(explanation, sizeof explanation, format, arguments);
  va_end(arguments);
  return last_error = explained_error = error;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  return !error ? "no error" : error == explained_error ? explanation : "an error on the software GPU";
}

const char *cudaGetErrorName(cudaError_t error) {
  return !error ? "cudaSuccess" : error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "cudaError";
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **text) {
  *text = cudaGetErrorName((cudaError_t)error);
  return CUDA_SUCCESS;
}

// --- Properties. The limits are those of the table of compute capabilities in CUDA's programming guide.

static int shared_memory_of_a_block(void) {
  if (card.major < 8) return 64 << 10;
  if (card.major == 8) return (card.minor == 0 ? 163 : 99) << 10;
  return (card.major < 12 ? 227 : 99) << 10;
}

static int attribute(int which) {
  bool is_data_centre = shared_memory_of_a_block() > 100 << 10;
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return card.major;
    case cudaDevAttrComputeCapabilityMinor: return card.minor;
    case cudaDevAttrMultiProcessorCount: return card.processors;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return is_data_centre ? 2048 : card.major < 8 ? 1024 : 1536;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return is_data_centre ? 32 : 16;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_memory_of_a_block();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory_of_a_block() + (card.major < 8 ? 0 : 1024);
    // An A100's, for any card. They only steer the choice of a kernel's block sizes.
    case cudaDevAttrL2CacheSize: return 40 << 20;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 1410000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrManagedMemory:
    case cudaDevAttrConcurrentManagedAccess:
    case cudaDevAttrCooperativeLaunch:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *p, int device) {
  *p = (struct cudaDeviceProp){
      .major = card.major,
      .minor = card.minor,
      .totalGlobalMem = card.memory,
      .multiProcessorCount = card.processors,
      .warpSize = attribute(cudaDevAttrWarpSize),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .unifiedAddressing = 1,
      .managedMemory = 1,
      .pciBusID = device,
      .uuid.bytes = {device + 1},
  };
  for (int axis = 0; axis < 3; axis++) {
    p->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    p->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  strcpy(p->name, card.name);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  return (*count = visible_count()) ? cudaSuccess : fail(cudaErrorNoDevice, "no CUDA-capable device is detected");
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= card.count)
    return fail(cudaErrorInvalidDevice, "invalid device ordinal: the software GPU was started with --gpus %d", card.count);
  current_device = device;
  return cudaSuccess;
}

// A function that only writes its answer through a pointer.
#define ANSWER(signature, answer) signature { return answer, 0; }

ANSWER(cudaError_t cudaGetDevice(int *device), *device = current_device)
ANSWER(cudaError_t cudaDriverGetVersion(int *version), *version = CUDA_VERSION)
ANSWER(cudaError_t cudaRuntimeGetVersion(int *version), *version = CUDA_VERSION)
ANSWER(cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device), *value = attribute(which))
ANSWER(cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer), *can = 0)
ANSWER(cudaError_t cudaDeviceGetPCIBusId(char *text, int size, int device), snprintf(text, size, "0000:%02x:00.0", device))
ANSWER(CUresult cuDriverGetVersion(int *version), *version = CUDA_VERSION)
ANSWER(CUresult cuDeviceGetCount(int *count), *count = visible_count())
ANSWER(CUresult cuDeviceGet(CUdevice *device, int index), *device = index)
ANSWER(CUresult cuDeviceGetName(char *text, int size, CUdevice device), snprintf(text, size, "%s", card.name))
ANSWER(CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device), *value = attribute(which))
ANSWER(CUresult cuCtxGetDevice(CUdevice *device), *device = current_device)
ANSWER(CUresult cuCtxGetCurrent(CUcontext *context), *context = (CUcontext)(64L + current_device))
ANSWER(CUresult cuCtxGetLimit(size_t *value, CUlimit limit), *value = 0)
ANSWER(CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device), *context = (CUcontext)(64L + device))
ANSWER(CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active), (*flags = 0, *active = 1))

// --- The driver's functions by name, as torch and Triton ask for them

// NVIDIA's own libraries ask for tables of undocumented functions. NVRTC does without.
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

static void *own_function(const char *name) {
  Dl_info self;
  char second_version[256];
  dladdr(own_function, &self);
  void *library = dlopen(self.dli_fname, RTLD_NOLOAD | RTLD_LAZY);
  snprintf(second_version, sizeof second_version, "%s_v2", name);
  // cuCtxGetDevice_v2 is another function, which takes a context.
  return (strcmp(name, "cuCtxGetDevice") ? dlsym(library, second_version) : NULL) ?: dlsym(library, name);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
  *function = own_function(name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  return (CUresult)cudaGetDriverEntryPointByVersion(name, function, version, flags, (void *)status);
}
