/* Enough of CANN's runtime for the real torch_npu to load. Memory is the host's, and legacy kernels compute nothing.
   FAKE_SOC names the chip, FAKE_COUNT is the number of cards, and FAKE_OP_ERR fails launches while it is set. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { BAD_DEVICE = 107001, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001 };
static const size_t CARD_BYTES = 1ull << 31;
static int current = -1;

static int setting(const char *name, int fallback) {
  const char *text = getenv(name);
  return text ? atoi(text) : fallback;
}

const char *aclrtGetSocName(void) { return getenv("FAKE_SOC") ? getenv("FAKE_SOC") : "Ascend910B3"; }
const char *aclGetRecentErrMsg(void) { return ""; }

int aclrtGetDeviceCount(uint32_t *count) { *count = setting("FAKE_COUNT", 1); return 0; }
int aclrtSetDevice(int card) { if (card >= setting("FAKE_COUNT", 1)) return BAD_DEVICE; current = card; return 0; }
int aclrtGetDevice(int *card) { if (current < 0) return NO_CONTEXT; *card = current; return 0; }
int aclrtGetCurrentContext(void **context) { *context = &current; return 0; }

int aclrtMalloc(void **block, size_t size, int policy) {
  return size > CARD_BYTES || posix_memalign(block, 512, size) ? OUT_OF_MEMORY : 0;
}
int aclrtMallocAlign32(void **block, size_t size, int policy) { return aclrtMalloc(block, size, policy); }
int aclrtMallocHost(void **block, size_t size) { return aclrtMalloc(block, size, 0); }
int aclrtFree(void *block) { free(block); return 0; }
int aclrtFreeHost(void *block) { free(block); return 0; }
int aclrtGetMemInfo(int kind, size_t *free_bytes, size_t *total) { *free_bytes = *total = CARD_BYTES; return 0; }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size, int kind) { memmove(to, from, size); return 0; }

int aclrtCreateStream(void **stream) { *stream = malloc(8); return 0; }
int aclrtCreateStreamWithConfig(void **stream, unsigned priority, unsigned flags) { return aclrtCreateStream(stream); }
int aclrtSynchronizeDevice(void) { return 0; }
int aclrtSynchronizeDeviceWithTimeout(int milliseconds) { return 0; }

typedef struct { void *data; size_t size; } Buffer;
Buffer *aclCreateDataBuffer(void *data, size_t size) { return memcpy(malloc(sizeof(Buffer)), &(Buffer){data, size}, sizeof(Buffer)); }
int aclDestroyDataBuffer(Buffer *buffer) { free(buffer); return 0; }

/* A format cast moves the bytes as they are, so that a tensor in an internal format can be read back. */
int aclopCompileAndExecute(const char *op, int input_count, void *input_kinds, Buffer **inputs,
                           int output_count, void *output_kinds, Buffer **outputs) {
  if (!strcmp(op, "Identity") || !strcmp(op, "TransData"))
    memmove(outputs[0]->data, inputs[0]->data, inputs[0]->size < outputs[0]->size ? inputs[0]->size : outputs[0]->size);
  return setting("FAKE_OP_ERR", 0);
}
size_t aclGetCompileoptSize(int option) { return 8; }
int aclGetCompileopt(int option, char *value, size_t size) { strcpy(value, "disable"); return 0; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return 0; }

/* What the compilers ask about the chip. */
enum { CUBE_CORES = 20, VECTOR_CORES = 40, L2_BYTES = 192 << 20 }; /* as on a 910B3 */

int aclGetDeviceCapability(uint32_t card, int kind, int64_t *value) {
  *value = kind == 0 ? CUBE_CORES : kind == 1 ? VECTOR_CORES : L2_BYTES;
  return 0;
}
int aclrtGetDeviceResLimit(int card, int kind, uint32_t *value) { *value = kind ? VECTOR_CORES : CUBE_CORES; return 0; }
int aclrtGetStreamResLimit(void *stream, int kind, uint32_t *value) { return aclrtGetDeviceResLimit(0, kind, value); }

/* Everything takes one millisecond. */
int aclrtCreateEventWithFlag(void **event, uint32_t flags) { *event = malloc(8); return 0; }
int aclrtCreateEventExWithFlag(void **event, uint32_t flags) { return aclrtCreateEventWithFlag(event, flags); }
int aclrtQueryEventStatus(void *event, int *is_complete) { *is_complete = 1; return 0; }
int aclrtEventElapsedTime(float *milliseconds, void *start, void *end) { *milliseconds = 1; return 0; }
