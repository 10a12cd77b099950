// Enough of cuBLAS for a model with linear layers to run. Like kernels, its products leave their output as it was.

#define SUCCEEDS(name) \
  extern "C" int name() { return 0; }

static int handle;

extern "C" int cublasCreate_v2(void** made) { return *made = &handle, 0; }
extern "C" int cublasGetMathMode(void*, int* mode) { return *mode = 0, 0; }
extern "C" int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0, 0; }

SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)

SUCCEEDS(cublasGemmEx)
SUCCEEDS(cublasGemmStridedBatchedEx)
SUCCEEDS(cublasSdot_v2)
SUCCEEDS(cublasSgemm_v2)
SUCCEEDS(cublasSgemmEx)
SUCCEEDS(cublasSgemmStridedBatched)
SUCCEEDS(cublasSgemv_v2)

// cuBLASLt's descriptors need no GPU, so the real library makes those.
SUCCEEDS(cublasLtMatmul)
extern "C" int cublasLtCreate(void** made) { return *made = &handle, 0; }
extern "C" int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}
