// Strict stand-ins for NVIDIA's libraries, on the CPU. They are test code, never a fallback.
//
// A stream does nothing until it is waited for, which is the least that a real one may do. Device
// addresses carry a bit that makes them fault if host code follows them.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include <cuda.h>

using Lock = std::lock_guard<std::recursive_mutex>;
using Gpu = CUctx_st;
using Stream = CUstream_st;

constexpr uintptr_t DEVICE_BIT = uintptr_t(1) << 62;

struct CUstream_st {
    Gpu& gpu;
    std::deque<std::function<void()>> pending;
    uint64_t queued = 0;

    void queue(std::function<void()> work);
    // Does the work up to a position, and tells whether there was any.
    bool run_until(uint64_t position);
};

struct CUctx_st {
    int architecture;
    // Whether blocks and threads run in descending order.
    bool backwards;
    std::recursive_mutex mutex;
    // The first is the default stream.
    std::deque<Stream> streams;
    std::map<uintptr_t, size_t> allocations, pinned;
    std::map<std::string, std::atomic<uint64_t>> counters;
    // The path of the image that was launched last.
    std::string last_kernel;

    // What tests count, and the faults that they ask for.
    std::atomic<uint64_t>& operator[](const char* name);
    // The host's pointer to bytes that must lie within one allocation.
    void* host(uintptr_t address, size_t bytes);
    // Counts down `allocations_until_failure`.
    bool fails_to_allocate();
};

// The top of this thread's stack of contexts, or null.
Gpu* current_gpu();
// Null unless the stream belongs to the current context.
Stream* find_stream(CUstream handle);
// Ends the process, for a fault that real hardware would not report in time, if at all.
void require(bool condition, const std::string& fault);

// The handle of cuBLAS or cuSOLVER, which is good only in the context that it was made in.
struct Handle {
    Stream* stream;
    bool is_current() const { return &stream->gpu == current_gpu(); }
};

// A column-major matrix in device memory.
template <class T> struct Matrix {
    T* first;
    long leading;

    Matrix(Gpu& gpu, const void* address, long rows, long columns, long leading) : leading(leading) {
        require(uintptr_t(address) % sizeof(T) == 0, "a misaligned matrix");
        const long span = rows && columns ? (columns - 1) * leading + rows : 0;
        first = static_cast<T*>(gpu.host(uintptr_t(address), span * sizeof(T)));
    }
    T& operator()(long row, long column = 0) const { return first[column * leading + row]; }
};
