// What torch and Transformer Engine must hear from cuBLAS and cuDNN: versions, and one algorithm with no workspace.
#include "device.h"

#include <cublasLt.h>
#include <cublas_v2.h>
#include <cudnn.h>

size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDA_VERSION; }

// It refuses recurrent nets, and any other error is that of a launch.
const char *cudnnGetErrorString(cudnnStatus_t status) {
  if (status == CUDNN_STATUS_NOT_SUPPORTED) return "the software GPU has no recurrent nets of cuDNN's. Use a real card";
  return cudaGetErrorString(cudaErrorNotSupported);
}

const char *cublasGetStatusString(cublasStatus_t status) { return cudaGetErrorString(cudaErrorNotSupported); }
const char *cusparseGetErrorString(int status) { return cudaGetErrorString(cudaErrorNotSupported); }
void cudnnGetLastErrorString(char *text, size_t size) { snprintf(text, size, "%s", cudnnGetErrorString(0)); }

cudnnStatus_t cudnnGetProperty(libraryPropertyType part, int *number) {
  *number = part == MAJOR_VERSION ? CUDNN_MAJOR : part == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}

cublasStatus_t cublasGetVersion(cublasHandle_t handle, int *version) {
  *version = CUBLAS_VERSION;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int asked,
                                              cublasLtMatmulHeuristicResult_t results[], int *found) {
  memset(results, 0, sizeof *results);
  *found = 1;
  return CUBLAS_STATUS_SUCCESS;
}

// torch would go on to ask how cuDNN lays out the weights, which only the real one knows.
cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t *descriptor) { return CUDNN_STATUS_NOT_SUPPORTED; }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *descriptor) {
  *descriptor = new_handle();
  return CUDNN_STATUS_SUCCESS;
}

// The heuristics name one engine, every number is zero, and every other list is empty.
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t asked, int64_t *found, void *answer) {
  size_t size = type == CUDNN_TYPE_INT64 ? 8 : type == CUDNN_TYPE_INT32 ? 4 : 0;
  if (found) *found = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || (size && asked == 1);
  if (answer && asked > 0) memset(answer, 0, size);
  return CUDNN_STATUS_SUCCESS;
}
