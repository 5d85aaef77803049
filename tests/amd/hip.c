// A stand-in for libamdhip64.so, with one card for each chip in $DOTFUSE_AMD_CHIPS.
// Every call is synchronous. Device memory is an arena that is shared with server.py, which loads
// the modules and runs the kernels. It is a process of its own because IREE launches from a thread
// that cannot count on Python's lock.
#define _GNU_SOURCE
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

enum { OK = 0, INVALID = 1, NO_MEMORY = 2, NOT_STARTED = 3, FAILED = 719, UNSUPPORTED = 801 };
enum { LOAD, FIND, LAUNCH };
enum { PAGE = 4096, MAX_ALLOCATIONS = 1 << 20, MAX_ARGUMENTS = 512, MAX_ARGUMENT_BYTES = 4096 };
static const size_t ARENA_BYTES = 1ull << 38;

// The head of the arena, which memory.py reads. Addresses are never reused, so `starts` is sorted.
typedef struct {
  uint64_t address, count, starts[MAX_ALLOCATIONS], ends[MAX_ALLOCATIONS];
} Arena;

// A reply of the server. An `id` of 0 is a refusal.
typedef struct {
  uint64_t id, count;
  struct { uint64_t offset, size; } arguments[MAX_ARGUMENTS];
} Function;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Arena* arena;
static size_t used = 2 * sizeof(Arena) / PAGE * PAGE;
static int arena_file, channel = -1, chip_count;
static char* chips[16];
static __thread char** context = chips;  // The current card's entry in `chips`.

__attribute__((constructor)) static void start(void) {
  char* names = strdup(getenv("DOTFUSE_AMD_CHIPS") ?: "");
  for (char* name; chip_count < 16 && (name = strsep(&names, ",")) && *name;)
    chips[chip_count++] = name;
  arena_file = memfd_create("hip", MFD_CLOEXEC);
  if (arena_file < 0 || ftruncate(arena_file, ARENA_BYTES)) return;
  void* mapped = mmap(0, ARENA_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, arena_file, 0);
  if (mapped != MAP_FAILED) (arena = mapped)->address = (uint64_t)mapped;
}

// The server gets the socket as its standard input, and the arena as descriptor 3.
static int start_server(void) {
  char* command[] = {getenv("DOTFUSE_AMD_PYTHON"), "-m", "tests.amd.server", 0};
  int ends[2];
  pid_t server;
  posix_spawn_file_actions_t files;
  if (!command[0] || socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends)) return -1;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, ends[1], 0);
  posix_spawn_file_actions_adddup2(&files, arena_file, 3);
  int failed = posix_spawn(&server, command[0], &files, 0, command, environ);
  posix_spawn_file_actions_destroy(&files);
  close(ends[1]);
  return failed ? -1 : ends[0];
}

// A request is ten numbers and some bytes.
static int ask(uint64_t words[10], const void* bytes, size_t size, Function* reply) {
  struct iovec parts[] = {{words, 10 * sizeof *words}, {(void*)bytes, size}};
  pthread_mutex_lock(&lock);
  if (channel < 0) channel = start_server();
  struct msghdr message = {.msg_iov = parts, .msg_iovlen = 2};
  int answered = TEMP_FAILURE_RETRY(sendmsg(channel, &message, MSG_NOSIGNAL)) > 0 &&
                 TEMP_FAILURE_RETRY(recv(channel, reply, sizeof *reply, 0)) > 0;
  pthread_mutex_unlock(&lock);
  return answered && reply->id ? OK : FAILED;
}

// Memory

// New memory holds NaN in every float type, and a gap follows it.
static int allocate(void** pointer, size_t size) {
  pthread_mutex_lock(&lock);
  int fits = size < ARENA_BYTES - used - 2 * PAGE && arena->count < MAX_ALLOCATIONS;
  if (fits) {
    *pointer = memset((char*)arena + used, 0xff, size);
    arena->starts[arena->count] = (uint64_t)*pointer;
    arena->ends[arena->count++] = (uint64_t)*pointer + size;
    used += (size / PAGE + 2) * PAGE;
  }
  pthread_mutex_unlock(&lock);
  return fits ? OK : NO_MEMORY;
}

// The last allocation that starts at or before a pointer.
static size_t allocation_of(const void* pointer) {
  size_t low = 0, high = arena->count;
  while (high - low > 1) {
    size_t middle = (low + high) / 2;
    *(arena->starts[middle] <= (uint64_t)pointer ? &low : &high) = middle;
  }
  return low;
}

static int release(void* pointer) {
  size_t at = allocation_of(pointer);
  if (arena->starts[at] != (uint64_t)pointer) return pointer ? INVALID : OK;
  madvise(pointer, arena->ends[at] - arena->starts[at], MADV_REMOVE);
  arena->ends[at] = arena->starts[at];
  return OK;
}

static int overruns(const void* pointer, size_t size) {
  int on_device = (uint64_t)pointer - arena->address < ARENA_BYTES;
  return size && on_device && (uint64_t)pointer + size > arena->ends[allocation_of(pointer)];
}

static int copy(void* to, const void* from, size_t size) {
  if (overruns(to, size) || overruns(from, size)) return INVALID;
  memmove(to, from, size);
  return OK;
}

#define ALLOCATES(name) int name(void** pointer, size_t size) { return allocate(pointer, size); }
#define RELEASES(name) int name(void* pointer) { return release(pointer); }
#define COPIES(name) int name(void* to, void* from, size_t size) { return copy(to, from, size); }
#define FILLS(name, type)                                  \
  int name(type* to, type value, size_t count) {           \
    if (overruns(to, count * sizeof value)) return INVALID; \
    while (count--) *to++ = value;                         \
    return OK;                                             \
  }
ALLOCATES(hipMalloc) ALLOCATES(hipMallocAsync) ALLOCATES(hipMallocFromPoolAsync)
ALLOCATES(hipMallocManaged) ALLOCATES(hipHostMalloc)
RELEASES(hipFree) RELEASES(hipFreeAsync) RELEASES(hipHostFree)
COPIES(hipMemcpy) COPIES(hipMemcpyAsync) COPIES(hipMemcpyHtoD) COPIES(hipMemcpyHtoDAsync)
COPIES(hipMemcpyDtoH) COPIES(hipMemcpyDtoHAsync) COPIES(hipMemcpyDtoD) COPIES(hipMemcpyDtoDAsync)
FILLS(hipMemset, char) FILLS(hipMemsetAsync, char) FILLS(hipMemsetD8Async, char)
FILLS(hipMemsetD16Async, short) FILLS(hipMemsetD32Async, int)
int hipHostGetDevicePointer(void** device, void* host) { *device = host; return OK; }

// Kernels

// The server gets a copy of the file, and room in which to lay out its segments.
int hipModuleLoadData(void** module, const Elf64_Ehdr* elf) {
  const Elf64_Shdr* sections = (void*)((char*)elf + elf->e_shoff);
  size_t size = elf->e_shoff + elf->e_shnum * sizeof *sections, span = 0;
  for (const Elf64_Shdr* s = sections; s < sections + elf->e_shnum; s++) {
    if (s->sh_type != SHT_NOBITS && s->sh_offset + s->sh_size > size)
      size = s->sh_offset + s->sh_size;
    if (s->sh_addr + s->sh_size > span) span = s->sh_addr + s->sh_size;
  }
  void* file;
  if (allocate(&file, size) || allocate(module, span)) return NO_MEMORY;
  memcpy(file, elf, size);
  uint64_t words[10] = {LOAD, (uint64_t)*module, (uint64_t)file, size};
  int status = ask(words, *context, strlen(*context), &(Function){});
  release(file);
  return status;
}
int hipModuleLoadDataEx(void** module, const void* elf) { return hipModuleLoadData(module, elf); }
RELEASES(hipModuleUnload)

int hipModuleGetFunction(Function** function, void* module, const char* name) {
  *function = calloc(1, sizeof **function);
  return ask((uint64_t[10]){FIND, (uint64_t)module}, name, strlen(name), *function);
}

// The arguments come as a pointer to each, or in `extra` as {1, bytes, 2, &size, 3}.
int hipModuleLaunchKernel(Function* function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned x, unsigned y, unsigned z, unsigned lds, void* stream,
                          char** arguments, char** extra) {
  char packed[MAX_ARGUMENT_BYTES] = {0};
  if (!(grid_x && grid_y && grid_z && x && y && z)) return INVALID;
  for (uint64_t i = 0; i < function->count; i++) {
    uint64_t offset = function->arguments[i].offset, size = function->arguments[i].size;
    if (offset + size > sizeof packed || !(arguments || extra)) return INVALID;
    memcpy(packed + offset, arguments ? arguments[i] : extra[1] + offset, size);
  }
  void* segment;
  if (allocate(&segment, sizeof packed)) return NO_MEMORY;
  memcpy(segment, packed, sizeof packed);
  uint64_t words[] = {LAUNCH, function->id, (uint64_t)segment, grid_x, grid_y, grid_z, x, y, z, lds};
  int status = ask(words, "", 0, &(Function){});
  release(segment);
  return status;
}
int hipFuncGetAttribute(int* value, int code) { *value = code == 0 ? 1024 : 0; return OK; }
int hipLaunchHostFunc(void* stream, void (*call)(void*), void* data) { call(data); return OK; }

// Cards

int hipInit(void) { return arena ? OK : NOT_STARTED; }
int hipGetDeviceCount(int* count) { *count = chip_count; return hipInit(); }
int hipDeviceGet(int* device, int ordinal) { *device = ordinal; return OK; }
int hipDeviceGetUuid(char* uuid, int device) { memset(uuid, 'a' + device, 16); return OK; }
int hipDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "emulated %s", chips[device]);
  return OK;
}
int hipGetDeviceProperties(char* properties, int device) {
  enum { BYTES = 792, NAME_BYTES = 256, ARCHITECTURE_AT = 396 };  // Of hipDeviceProp_tR0000.
  memset(properties, 0, BYTES);
  strcpy(properties + ARCHITECTURE_AT, chips[device]);
  return hipDeviceGetName(properties, NAME_BYTES, device);
}
int hipDeviceGetAttribute(int* value, int code, int device) {
  const char* chip = chips[device];
  switch (code) {
    case 26 ... 28: case 56: *value = 1024; break;  // Threads of a workgroup.
    case 29 ... 31: *value = INT32_MAX; break;      // Workgroups of a grid.
    case 63: *value = 64; break;                    // Compute units.
    case 74: case 75: *value = (strcmp(chip, "gfx950") ? 64 : 160) << 10; break;  // LDS.
    case 87: *value = strncmp(chip, "gfx9", 4) ? 32 : 64; break;                  // Lanes.
    default: *value = 0;
  }
  return OK;
}
int hipDeviceCanAccessPeer(int* can) { *can = 0; return OK; }
int hipGetDevice(int* device) { *device = context - chips; return OK; }
int hipSetDevice(int device) { context = chips + device; return OK; }
int hipDevicePrimaryCtxRetain(char*** result, int device) { *result = chips + device; return OK; }
int hipCtxSetCurrent(char** chosen) { context = chosen ?: chips; return OK; }
int hipCtxPushCurrent(char** chosen) { return hipCtxSetCurrent(chosen); }
int hipCtxGetCurrent(char*** result) { *result = context; return OK; }
int hipCtxPopCurrent(char*** result) { return result ? hipCtxGetCurrent(result) : OK; }
const char* hipGetErrorString(int status) { return status == NO_MEMORY ? "out of memory" : "refused"; }
const char* hipGetErrorName(int status) {
  switch (status) {
    case INVALID: return "hipErrorInvalidValue";
    case NO_MEMORY: return "hipErrorOutOfMemory";
    case NOT_STARTED: return "hipErrorNotInitialized";
    case FAILED: return "hipErrorLaunchFailure";
    default: return "hipErrorNotSupported";
  }
}

// Calls that have nothing to do, since all work is done before its call returns.

#define CREATES(name) int name(void** handle) { *handle = malloc(1); return OK; }
#define DESTROYS(name) int name(void* handle) { free(handle); return OK; }
#define SUCCEEDS(name) int name(void) { return OK; }
CREATES(hipEventCreate) CREATES(hipEventCreateWithFlags) CREATES(hipMemPoolCreate)
CREATES(hipStreamCreate) CREATES(hipStreamCreateWithFlags)
DESTROYS(hipEventDestroy) DESTROYS(hipMemPoolDestroy) DESTROYS(hipStreamDestroy)
SUCCEEDS(hipDevicePrimaryCtxRelease) SUCCEEDS(hipDeviceSynchronize) SUCCEEDS(hipEventQuery)
SUCCEEDS(hipEventRecord) SUCCEEDS(hipEventSynchronize) SUCCEEDS(hipFuncSetAttribute)
SUCCEEDS(hipGetLastError) SUCCEEDS(hipHostRegister) SUCCEEDS(hipHostUnregister)
SUCCEEDS(hipMemPoolSetAttribute) SUCCEEDS(hipMemPoolTrimTo) SUCCEEDS(hipMemPrefetchAsync)
SUCCEEDS(hipStreamQuery) SUCCEEDS(hipStreamSynchronize) SUCCEEDS(hipStreamWaitEvent)

// Calls that IREE looks up and does not make.

#define LACKS(name) \
  int name(void) { fputs("the emulator has no " #name "\n", stderr); return UNSUPPORTED; }
LACKS(hipDeviceEnablePeerAccess) LACKS(hipDrvGraphAddMemcpyNode)
LACKS(hipEventElapsedTime) LACKS(hipGraphAddEmptyNode) LACKS(hipGraphAddEventRecordNode)
LACKS(hipGraphAddKernelNode) LACKS(hipGraphAddMemsetNode) LACKS(hipGraphCreate)
LACKS(hipGraphDestroy) LACKS(hipGraphExecDestroy) LACKS(hipGraphInstantiate) LACKS(hipGraphLaunch)
LACKS(hipLaunchKernel) LACKS(hipMemPoolGetAttribute) LACKS(hipModuleGetGlobal)
