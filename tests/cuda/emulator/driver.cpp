// As much of libcuda as Triton calls. A module's image is its PTX, which the real driver also accepts.
#include "cuda.h"
#include "memory.h"

static std::string last_error;

extern "C" {

// For __init__.py.

Counts* emulator_counts() { return &counts; }
void emulator_set_arguments(const Argument* first, int count) { arguments.assign(first, first + count); }

// Loading and launching.

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = reinterpret_cast<CUmodule>(new Kernel(parse(static_cast<const char*>(image))));
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  delete reinterpret_cast<Kernel*>(module);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  *function = reinterpret_cast<CUfunction>(module);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void**) {
  const Kernel& kernel = *reinterpret_cast<Kernel*>(function);
  counts.launches++;
  try {
    run(kernel, {{config->gridDimX, config->gridDimY, config->gridDimZ},
                 int(config->blockDimX / LANES),
                 int(config->sharedMemBytes),
                 parameters});
  } catch (const Fault& fault) {
    last_error = (kernel.name + ": " + fault.message).substr(0, 900);  // Triton's buffer holds 1,024.
    return CUDA_ERROR_LAUNCH_FAILED;
  }
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** text) {
  *text = last_error.c_str();
  return CUDA_SUCCESS;
}

// Questions, answered for one device whose memory is the host's.

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(answer) = pointer;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* answer, CUdevice_attribute attribute, CUdevice) {
  // The least shared memory that any GPU since sm_80 gives a program.
  *answer = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 99 * 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* answer, CUfunction_attribute attribute, CUfunction) {
  *answer = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&counts);  // Anything but null.
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// Triton links to these, and does not call them once there is a context.

CUresult cuCtxGetDevice(CUdevice*) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxGetLimit(size_t*, CUlimit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetCurrent(CUcontext) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDeviceGet(CUdevice*, int) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext*, CUdevice) { return CUDA_ERROR_NOT_SUPPORTED; }
}
