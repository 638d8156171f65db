// A CUDA driver that runs nothing, and hands each launch to a callback. It poses as an H100's.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS_PER_BLOCK = 0, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };

void (*on_launch)(void *config, void *function, void **parameters);

int cuLaunchKernelEx(void *config, void *function, void **parameters) {
    if (on_launch) on_launch(config, function, parameters);
    return 0;
}

int cuCtxGetCurrent(void **context) { return *context = &on_launch, 0; }
int cuDriverGetVersion(int *version) { return *version = 13020, 0; }
int cuPointerGetAttribute(uint64_t *value, int which, uint64_t pointer) { return *value = pointer, 0; }
int cuModuleLoadData(void **module) { return *module = malloc(1), 0; }
int cuModuleGetFunction(void **function, void *module) { return *function = module, 0; }
int cuFuncGetAttribute(int *value, int which) { return *value = which == MAX_THREADS_PER_BLOCK ? 1024 : 0, 0; }

int cuDeviceGetAttribute(int *value, int which) {
    return *value = which == CAPABILITY_MAJOR ? 9 : which == CAPABILITY_MINOR ? 0 : 227 * 1024, 0;
}

// The descriptor's 16 words just list the arguments.
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, uint64_t *sizes,
                           uint64_t *strides, uint32_t *box, uint32_t *steps, int interleave, int swizzle) {
    memset(map, 0, 128);
    map[0] = address, map[2] = type << 16 | rank << 8 | swizzle;
    for (uint32_t axis = 0; axis < rank; axis++) {
        map[3 + axis] = sizes[axis] << 16 | box[axis];
        map[8 + axis] = axis ? strides[axis - 1] : 0;
    }
    return 0;
}
