// libcuda: contexts, memory, streams and events. The `stand_in_` functions are for tests.

#include <cstdio>
#include <cstring>
#include <vector>

#include "gpu.h"

// Bytes after each allocation, which must keep the filling that all new memory has.
constexpr size_t FENCE = 256;
constexpr char FILLING = 0x7f;

struct CUevent_st {
    Stream* stream = nullptr;
    uint64_t position = 0;
};

static std::recursive_mutex gpus_mutex;
static auto& gpus = *new std::deque<Gpu>;
static std::atomic<bool> is_started;
static thread_local std::vector<Gpu*> contexts;

static Gpu* numbered(int ordinal) {
    Lock lock(gpus_mutex);
    return size_t(ordinal) < gpus.size() ? &gpus[ordinal] : nullptr;
}

static bool contains(const std::map<uintptr_t, size_t>& ranges, uintptr_t address, size_t bytes) {
    auto after = ranges.upper_bound(address);
    return after != ranges.begin() && (--after, address + bytes <= after->first + after->second);
}

static CUresult wait(Stream& stream, uint64_t position) {
    stream.gpu["waits"] += stream.run_until(position);
    return CUDA_SUCCESS;
}

void require(bool condition, const std::string& fault) {
    if (condition) return;
    fprintf(stderr, "stand-in: %s\n", fault.c_str());
    abort();
}

Gpu* current_gpu() { return contexts.empty() ? nullptr : contexts.back(); }

Stream* find_stream(CUstream handle) {
    Gpu* gpu = current_gpu();
    if (!gpu) return nullptr;
    Lock lock(gpu->mutex);
    return !handle ? &gpu->streams[0] : &handle->gpu == gpu ? handle : nullptr;
}

void Stream::queue(std::function<void()> work) {
    Lock lock(gpu.mutex);
    pending.push_back(work);
    ++queued;
}

bool Stream::run_until(uint64_t position) {
    Lock lock(gpu.mutex);
    const size_t before = pending.size();
    for (; queued - pending.size() < position; pending.pop_front()) pending.front()();
    return pending.size() < before;
}

std::atomic<uint64_t>& Gpu::operator[](const char* name) {
    Lock lock(mutex);
    return counters[name];
}

void* Gpu::host(uintptr_t address, size_t bytes) {
    Lock lock(mutex);
    const bool is_lent = (*this)["has_foreign_memory"] && address & DEVICE_BIT;
    require(!bytes || is_lent || contains(allocations, address, bytes), "an access outside this GPU's allocations");
    return reinterpret_cast<void*>(address ^ DEVICE_BIT);
}

bool Gpu::fails_to_allocate() {
    auto& left = (*this)["allocations_until_failure"];
    return left && !--left;
}

extern "C" int stand_in_add_gpu(int architecture, bool backwards) {
    Lock lock(gpus_mutex);
    Gpu& gpu = gpus.emplace_back();
    gpu.architecture = architecture;
    gpu.backwards = backwards;
    gpu.streams.push_back({gpu});
    return gpus.size() - 1;
}

extern "C" Stream* stand_in_add_stream(int ordinal) {
    Gpu& gpu = *numbered(ordinal);
    Lock lock(gpu.mutex);
    return &gpu.streams.emplace_back(Stream{gpu});
}

extern "C" std::atomic<uint64_t>* stand_in_counter(int ordinal, const char* name) { return &(*numbered(ordinal))[name]; }
extern "C" const char* stand_in_last_kernel(int ordinal) { return numbered(ordinal)->last_kernel.c_str(); }

// Lets a stream catch up, which is no wait of the host's. Tells whether it was behind.
extern "C" bool stand_in_run(int ordinal, Stream* handle) {
    Stream& stream = handle ? *handle : numbered(ordinal)->streams[0];
    return stream.run_until(stream.queued);
}

extern "C" bool stand_in_is_idle(int ordinal, Stream* handle) {
    return (handle ? *handle : numbered(ordinal)->streams[0]).pending.empty();
}

#define WITH_GPU                                              \
    if (!current_gpu()) return CUDA_ERROR_INVALID_CONTEXT;    \
    Gpu& gpu = *current_gpu();                                \
    Lock lock(gpu.mutex)

#define WITH_STREAM(handle)                                       \
    WITH_GPU;                                                     \
    if (!find_stream(handle)) return CUDA_ERROR_INVALID_HANDLE;   \
    Stream& stream = *find_stream(handle)

CUresult cuInit(unsigned flags) { return (is_started = !flags) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "refused by the stand-in", CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
    Lock lock(gpus_mutex);
    return is_started ? (*count = gpus.size(), CUDA_SUCCESS) : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    return numbered(*device = ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    switch (const int architecture = numbered(device)->architecture; attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return *value = architecture / 10, CUDA_SUCCESS;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return *value = architecture % 10, CUDA_SUCCESS;
        default: return CUDA_ERROR_INVALID_VALUE;
    }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = numbered(device), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back(context), CUDA_SUCCESS; }

CUresult cuCtxPopCurrent(CUcontext* context) {
    return (*context = current_gpu()) ? (contexts.pop_back(), CUDA_SUCCESS) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxSynchronize() {
    WITH_GPU;
    for (Stream& stream : gpu.streams) wait(stream, stream.queued);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    WITH_STREAM(handle);
    return wait(stream, stream.queued);
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    WITH_GPU;
    if (!bytes) return CUDA_ERROR_INVALID_VALUE;
    void* memory;
    if (gpu.fails_to_allocate() || posix_memalign(&memory, 256, bytes + FENCE)) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = uintptr_t(memset(memory, FILLING, bytes + FENCE)) | DEVICE_BIT;
    gpu.allocations[*address] = bytes;
    ++gpu["live_allocations"];
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    WITH_GPU;
    const auto allocation = gpu.allocations.extract(address);
    require(!allocation.empty(), "freeing what this GPU has not allocated");
    char* memory = reinterpret_cast<char*>(address ^ DEVICE_BIT);
    require(std::string(memory + allocation.mapped(), FENCE) == std::string(FENCE, FILLING), "a write past an allocation");
    free(memset(memory, FILLING, allocation.mapped()));
    --gpu["live_allocations"];
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost(void** address, size_t bytes) {
    WITH_GPU;
    if (gpu.fails_to_allocate()) return CUDA_ERROR_OUT_OF_MEMORY;
    gpu.pinned[uintptr_t(*address = malloc(bytes))] = bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* address) {
    WITH_GPU;
    require(gpu.pinned.erase(uintptr_t(address)), "freeing what is not pinned");
    return free(address), CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream handle) {
    WITH_STREAM(handle);
    stream.queue([=, &gpu] { memset(gpu.host(address, bytes), value, bytes); });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr address, const void* source, size_t bytes, CUstream handle) {
    WITH_STREAM(handle);
    require(contains(gpu.pinned, uintptr_t(source), bytes), "an upload from pageable memory, which may wait");
    stream.queue([=, &gpu] { memcpy(gpu.host(address, bytes), source, bytes); });
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr address, size_t bytes, CUstream handle) {
    WITH_STREAM(handle);
    gpu["blocking_downloads"] += !contains(gpu.pinned, uintptr_t(target), bytes);
    gpu["downloaded_bytes"] += bytes;
    stream.queue([=, &gpu] {
        gpu["garble_downloads"] ? memset(target, 0xff, bytes) : memcpy(target, gpu.host(address, bytes), bytes);
    });
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    WITH_GPU;
    return flags == CU_EVENT_DISABLE_TIMING ? (*event = new CUevent_st, CUDA_SUCCESS) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
    WITH_STREAM(handle);
    return *event = {&stream, stream.queued}, CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
    WITH_GPU;
    const Stream* stream = event->stream;
    return stream && stream->queued - stream->pending.size() < event->position ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) { return event->stream ? wait(*event->stream, event->position) : CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent event) { return delete event, CUDA_SUCCESS; }
