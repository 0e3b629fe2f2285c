/* A CANN that claims eight Ascend 910B2, computes nothing, and logs what it is asked to do.
 *
 * This file has the functions that must answer something. _install.py generates all others from
 * the macros at the end. Signatures are those of the headers in the torch_npu wheel.
 *
 * Device memory is address space that is never touched, so its size costs nothing. Only buffers of
 * up to SMALL bytes hold values: copies really copy them, a collective acts as if all ranks had
 * sent the same, and a kernel's result is zero.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { OK = 0, OUT_OF_MEMORY = 207001, NO_CONTEXT = 107002 };
enum { DEVICES = 8, SMALL = 64 << 10, PAGE = 4096, MAX_DIMS = 16 };

/* The log. A line is: kind, name, stream, event, bytes. */

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static FILE *log_file;
static char *log_text;
static size_t log_size;

void dry_log(const char *kind, const char *name, void *stream, void *event, size_t bytes) {
    pthread_mutex_lock(&log_lock);
    if (log_file)
        fprintf(log_file, "%s\t%s\t%zu\t%zu\t%zu\n", kind, name, (size_t)stream, (size_t)event, bytes);
    pthread_mutex_unlock(&log_lock);
}

void dry_start_log(void) {
    pthread_mutex_lock(&log_lock);
    free(log_text);
    log_file = open_memstream(&log_text, &log_size);
    pthread_mutex_unlock(&log_lock);
}

const char *dry_end_log(void) {
    pthread_mutex_lock(&log_lock);
    fclose(log_file);
    log_file = NULL;
    pthread_mutex_unlock(&log_lock);
    return log_text;
}

/* Devices */

static int current_device = -1;

int aclrtGetDeviceCount(uint32_t *count) { *count = DEVICES; return OK; }
int aclrtSetDevice(int device) { current_device = device; return OK; }
int aclrtGetLogicDevIdByUserDevId(int user, int *logical) { *logical = user; return OK; }
int aclrtGetCurrentContext(void **context) { *context = &current_device; return OK; }
const char *aclrtGetSocName(void) { return "Ascend910B2"; }
int aclsysGetVersionStr(char *package, char *version) { strcpy(version, "9.1.0"); return OK; }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value) { strcpy(value, "disable"); return OK; }

int aclrtGetDevice(int *device) {
    if (current_device < 0) return NO_CONTEXT;
    *device = current_device;
    return OK;
}

/* Streams and events. A handle is a number, and all work is done as soon as it is queued. */

static int new_handle(void **handle) {
    static size_t handles;
    *handle = (void *)__atomic_add_fetch(&handles, 1, __ATOMIC_RELAXED);
    return OK;
}

int aclrtCreateStream(void **stream) { return new_handle(stream); }
int aclrtCreateStreamWithConfig(void **stream) { return new_handle(stream); }
int aclrtCreateEventWithFlag(void **event) { return new_handle(event); }
int aclrtCreateEventExWithFlag(void **event) { return new_handle(event); }
int aclrtQueryEventStatus(void *event, int *status) { *status = 1 /* complete */; return OK; }
int aclrtQueryEventWaitStatus(void *event, int *status) { *status = 0 /* complete */; return OK; }
int aclrtStreamQuery(void *stream, int *status) { *status = 0 /* complete */; return OK; }
int aclrtStreamGetId(void *stream, int *id) { *id = (int)(size_t)stream; return OK; }
int aclmdlRICaptureGetInfo(void *stream, int *status) { *status = 0 /* no capture */; return OK; }

int aclrtRecordEvent(void *event, void *stream) {
    dry_log("event", __func__, stream, event, 0);
    return OK;
}

int aclrtStreamWaitEvent(void *stream, void *event) {
    dry_log("stream wait", __func__, stream, event, 0);
    return OK;
}

/* Memory */

int aclrtGetMemInfo(int kind, size_t *available, size_t *total) {
    *available = *total = (size_t)64 << 30;
    return OK;
}

/* A page in front of each block keeps its size. */
int aclrtMalloc(void **block, size_t size) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *start = mmap(NULL, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    madvise(start, PAGE + size, MADV_NOHUGEPAGE);
    *(size_t *)start = PAGE + size;
    *block = start + PAGE;
    return OK;
}

int aclrtFree(char *block) { return munmap(block - PAGE, *(size_t *)(block - PAGE)); }
int aclrtMallocAlign32(void **block, size_t size) { return aclrtMalloc(block, size); }
int aclrtMallocHost(void **block, size_t size) { return aclrtMalloc(block, size); }
int aclrtFreeHost(char *block) { return aclrtFree(block); }

static void copy_if_small(void *to, const void *from, size_t bytes) {
    if (0 < bytes && bytes <= SMALL) memmove(to, from, bytes);
}

static int copy(const char *kind, void *to, void *from, size_t bytes, int direction, void *stream) {
    enum { TO_DEVICE = 1, TO_HOST = 2 };
    const char *name = direction == TO_HOST ? "to host" : direction == TO_DEVICE ? "to device" : "on device";
    dry_log(kind, name, stream, NULL, bytes);
    copy_if_small(to, from, bytes);
    if (direction == TO_HOST && bytes > SMALL) memset(to, 0, bytes);
    return OK;
}

int aclrtMemcpy(void *to, size_t room, void *from, size_t bytes, int direction) {
    return copy("blocking copy", to, from, bytes, direction, NULL);
}

int aclrtMemcpyAsync(void *to, size_t room, void *from, size_t bytes, int direction, void *stream) {
    return copy("queued copy", to, from, bytes, direction, stream);
}

/* Kernels. torch_npu describes the tensors, asks for the workspace's size, and then launches. */

typedef struct {
    int64_t sizes[MAX_DIMS], strides[MAX_DIMS];
    size_t dims, count, element_size;
    int dtype;
    char *data;
} Tensor;

static __thread struct { Tensor *first, *last; size_t bytes; } described;

Tensor *aclCreateTensor(const int64_t *sizes, uint64_t dims, int dtype, const int64_t *strides,
                        int64_t offset, int format, const int64_t *storage_sizes,
                        uint64_t storage_dims, char *storage) {
    static const size_t element_sizes[] = { /* by aclDataType; all others take one byte */
        [0] = 4, [1] = 2, [3] = 4, [6] = 2, [7] = 2, [8] = 4, [9] = 8, [10] = 8, [11] = 8,
        [16] = 8, [17] = 16, [27] = 2, [33] = 4, [63] = 0};
    Tensor *tensor = calloc(1, sizeof *tensor);
    tensor->dims = dims;
    tensor->dtype = dtype;
    tensor->element_size = element_sizes[dtype & 63] ?: 1;
    tensor->data = storage + offset * tensor->element_size;
    tensor->count = 1;
    for (size_t dim = 0; dim < dims && dim < MAX_DIMS; dim++) {
        tensor->sizes[dim] = sizes[dim];
        tensor->strides[dim] = strides ? strides[dim] : 0;
        tensor->count *= sizes[dim];
    }
    described.first = described.first ?: tensor;
    described.last = tensor;
    described.bytes += tensor->count * tensor->element_size;
    return tensor;
}

int aclDestroyTensor(Tensor *tensor) {
    if (tensor == described.first || tensor == described.last) described.first = described.last = NULL;
    free(tensor);
    return OK;
}

/* torch_npu reads the shape of a result such as nonzero's from here, and frees the copy. */
int aclGetViewShape(const Tensor *tensor, int64_t **sizes, uint64_t *dims) {
    *sizes = memcpy(malloc(sizeof tensor->sizes), tensor->sizes, sizeof tensor->sizes);
    *dims = tensor->dims;
    return OK;
}

static char *element(const Tensor *tensor, size_t index) {
    int64_t offset = 0;
    for (size_t dim = tensor->dims; dim--; index /= tensor->sizes[dim])
        offset += index % tensor->sizes[dim] * tensor->strides[dim];
    return tensor->data + offset * tensor->element_size;
}

/* Write `from`, or zeros if it is NULL, into a small tensor. */
static void fill(const Tensor *to, const Tensor *from) {
    if (!to || to->count * to->element_size > SMALL) return;
    for (size_t index = 0; index < to->count; index++) {
        if (from) memmove(element(to, index), element(from, index), to->element_size);
        else memset(element(to, index), 0, to->element_size);
    }
}

/* Without this, a result would hold whatever the allocator's block held before. */
static int write_result(const char *kernel, Tensor *first_argument) {
    /* The compiler of the wheel chose whether arguments are described from the left or right. */
    bool from_left = first_argument == described.first;
    Tensor *first = from_left ? described.first : described.last;
    Tensor *last = from_left ? described.last : described.first;
    if (!first) return OK;
    if (strcmp(kernel, "aclnnInplaceCopy") == 0)
        fill(first, first->dtype == last->dtype && first->count == last->count ? last : NULL);
    else
        fill(strstr(kernel, "Inplace") ? first : last, NULL);
    /* torch_npu pads the end of an all-gather's vector, and DDP reads the ranks' sizes from one. */
    if (strcmp(kernel, "aclnnConstantPadNd") == 0 && first->count < last->count) {
        Tensor start = *last;
        start.count = first->count;
        fill(&start, first);
    }
    described.first = described.last = NULL;
    return OK;
}

static int launch(const char *kernel, void *stream) {
    dry_log("kernel", kernel, stream, NULL, described.bytes);
    described.bytes = 0;
    return OK;
}

/* A result whose size depends on values has the largest size. This one must be right, because the
 * derivative of masked_scatter reshapes it. */
int aclnnMaskedSelectGetWorkspaceSize(Tensor *values, Tensor *mask, Tensor *out) {
    write_result("aclnnMaskedSelect", values);
    for (size_t index = 0; index < mask->count && mask->count <= SMALL; index++)
        if (!*element(mask, index)) out->sizes[0] -= out->count / mask->count; /* it is broadcast */
    return OK;
}

int aclnnMaskedSelect(void *workspace, uint64_t size, void *executor, void *stream) {
    return launch(__func__, stream);
}

/* Operators that have no aclnn kernel are compiled at run time. */
int aclopCompileAndExecute(const char *operator, int inputs, void *input_shapes, void *input_data,
                           int outputs, void *output_shapes, void *output_data, void *attributes,
                           int engine, int flags, const char *path, void *stream) {
    char name[128];
    snprintf(name, sizeof name, "aclop%s", operator);
    return launch(name, stream);
}

/* at::native::cpu_fallback, which this library overrides by being preloaded. torch_npu's own
 * warning comes only once in a process. An OperatorHandle starts with a pointer to the name. */
#define CPU_FALLBACK _ZN2at6native12cpu_fallbackERKN3c1014OperatorHandleEPSt6vectorINS1_6IValueESaIS6_EEbNS1_11DispatchKeyE

void CPU_FALLBACK(char ***operator, void *stack, bool error_on_views, uint16_t dispatch_key) {
    dry_log("fallback", **operator, NULL, NULL, 0);
    typeof(CPU_FALLBACK) *original = dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), __func__);
    original(operator, stack, error_on_views, dispatch_key);
}

/* HCCL. The logged bytes are those of the buffer that this rank passes in. */

typedef struct { uint32_t size, rank; } Communicator;
typedef struct { int is_receive; void *buffer; uint64_t count; int dtype; uint32_t peer; } Transfer;

static int communicators;

int dry_communicators(void) { return communicators; }
uint32_t HcclGetCommConfigCapability(void) { return 32; }
int HcclGetCommName(Communicator *group, char *name) { sprintf(name, "%p", group); return OK; }
int HcclGetCommAsyncError(Communicator *group, int *error) { *error = OK; return OK; }
int HcclCommDestroy(Communicator *group) { communicators--; free(group); return OK; }

int HcclCommInitRootInfo(uint32_t size, void *root, uint32_t rank, Communicator **group) {
    dry_log("communicator", __func__, NULL, NULL, 0);
    communicators++;
    *group = malloc(sizeof **group);
    **group = (Communicator){size, rank};
    return OK;
}

int HcclCommInitRootInfoConfig(uint32_t size, void *root, uint32_t rank, void *config, Communicator **group) {
    return HcclCommInitRootInfo(size, root, rank, group);
}

static size_t bytes_of(uint64_t count, int dtype) {
    static const size_t element_sizes[] = {1, 2, 4, 2, 4, 8, 8, 1, 2, 4, 8, 2, 16}; /* by HcclDataType */
    return count * (dtype <= 12 ? element_sizes[dtype] : 1);
}

static uint64_t total(const uint64_t *counts, const Communicator *group) {
    uint64_t sum = 0;
    for (uint32_t rank = 0; rank < group->size; rank++) sum += counts[rank];
    return sum;
}

static int collective(const char *name, size_t bytes, void *stream) {
    dry_log("collective", name, stream, NULL, bytes);
    return OK;
}

/* Give each rank's place in `to` the same `bytes`. */
static void repeat(char *to, const char *from, size_t bytes, const Communicator *group) {
    for (uint32_t rank = 0; rank < group->size; rank++) copy_if_small(to + rank * bytes, from, bytes);
}

int HcclAllReduce(char *in, char *out, uint64_t count, int dtype, int op, Communicator *group, void *stream) {
    copy_if_small(out, in, bytes_of(count, dtype));
    return collective(__func__, bytes_of(count, dtype), stream);
}

/* What each rank sends in an all-gather of just this size, in place of a kernel's zeros. */
static struct { const char *values; size_t bytes; } supplied;

void dry_supply(const char *values, size_t bytes) {
    supplied.values = values;
    supplied.bytes = bytes;
}

int HcclAllGather(char *in, char *out, uint64_t count, int dtype, Communicator *group, void *stream) {
    if (supplied.values && supplied.bytes == bytes_of(count, dtype)) in = (char *)supplied.values;
    repeat(out, in, bytes_of(count, dtype), group);
    return collective(__func__, bytes_of(count, dtype), stream);
}

int HcclReduceScatter(char *in, char *out, uint64_t count, int dtype, int op, Communicator *group, void *stream) {
    size_t bytes = bytes_of(count, dtype);
    copy_if_small(out, in + group->rank * bytes, bytes);
    return collective(__func__, group->size * bytes, stream);
}

int HcclAlltoAll(char *in, uint64_t count, int dtype, char *out, uint64_t out_count, int out_dtype,
                 Communicator *group, void *stream) {
    size_t bytes = bytes_of(count, dtype);
    repeat(out, in + group->rank * bytes, bytes, group);
    return collective(__func__, group->size * bytes, stream);
}

int HcclAlltoAllV(char *in, uint64_t *counts, uint64_t *starts, int dtype, char *out, uint64_t *out_counts,
                  uint64_t *out_starts, int out_dtype, Communicator *group, void *stream) {
    uint64_t own = counts[group->rank];
    for (uint32_t rank = 0; rank < group->size; rank++)
        copy_if_small(out + bytes_of(out_starts[rank], dtype), in + bytes_of(starts[group->rank], dtype),
                      bytes_of(own < out_counts[rank] ? own : out_counts[rank], dtype));
    return collective(__func__, bytes_of(total(counts, group), dtype), stream);
}

int HcclAllGatherV(char *in, uint64_t count, char *out, uint64_t *out_counts, uint64_t *out_starts,
                   int dtype, Communicator *group, void *stream) {
    return collective(__func__, bytes_of(count, dtype), stream);
}

int HcclReduceScatterV(char *in, uint64_t *counts, uint64_t *starts, char *out, uint64_t out_count,
                       int dtype, int op, Communicator *group, void *stream) {
    return collective(__func__, bytes_of(total(counts, group), dtype), stream);
}

int HcclBroadcast(char *buffer, uint64_t count, int dtype, uint32_t root, Communicator *group, void *stream) {
    return collective(__func__, bytes_of(count, dtype), stream);
}

int HcclReduce(char *in, char *out, uint64_t count, int dtype, int op, uint32_t root, Communicator *group, void *stream) {
    return collective(__func__, bytes_of(count, dtype), stream);
}

int HcclScatter(char *in, char *out, uint64_t count, int dtype, uint32_t root, Communicator *group, void *stream) {
    return collective(__func__, group->rank == root ? group->size * bytes_of(count, dtype) : 0, stream);
}

int HcclSend(char *in, uint64_t count, int dtype, uint32_t peer, Communicator *group, void *stream) {
    return collective(__func__, bytes_of(count, dtype), stream);
}

int HcclRecv(char *out, uint64_t count, int dtype, uint32_t peer, Communicator *group, void *stream) {
    return collective(__func__, 0, stream);
}

int HcclBatchSendRecv(Transfer *transfers, uint32_t count, Communicator *group, void *stream) {
    size_t bytes = 0;
    for (Transfer *t = transfers; t < transfers + count; t++)
        if (!t->is_receive) bytes += bytes_of(t->count, t->dtype);
    return collective(__func__, bytes, stream);
}

/* Everything else that the wheel names. */

#define KERNEL(name) \
    int name##GetWorkspaceSize(Tensor *first) { return write_result(#name, first); } \
    int name(void *workspace, uint64_t size, void *executor, void *stream) { return launch(#name, stream); }
#define WAIT(name) int name(void) { dry_log("device wait", #name, NULL, NULL, 0); return OK; }
#define CONSTRUCTOR(name) void *name(void) { return &current_device; /* anything but NULL */ }
#define NOTHING(name) long name(void) { return OK; }

#include "generated.h"
