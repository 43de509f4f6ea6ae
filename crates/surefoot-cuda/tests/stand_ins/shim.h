// Runs a CUDA kernel on the CPU, with one fiber for each thread. It is test code, never a fallback.
//
// Each warp runs as far as it can before the next starts, and each thread likewise within its warp.
// So a missing barrier reads stale memory in at least one of the two orders.

#include <pthread.h>
#include <setjmp.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static
#define sqrt __builtin_sqrt
#define sqrtf __builtin_sqrtf
#define fabs __builtin_fabs
#define fabsf __builtin_fabsf
#define exp2 __builtin_exp2
#define log2 __builtin_log2
#define fma __builtin_fma
#define fmaf __builtin_fmaf
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __uint_as_float(x) __builtin_bit_cast(float, x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)

// Device addresses carry a bit that makes them invalid on the host, and host addresses lack it.
static void* __cvta_global_to_generic(unsigned long long address) {
    if (!address) return nullptr;
    if (address >> 62 != 1) __builtin_trap();
    return (void*)(address ^ 1ull << 62);
}

static struct { unsigned x; } threadIdx, blockIdx;

namespace shim {
enum State { Running, InShuffle, AtBarrier, Finished };
constexpr unsigned MOST_THREADS = 512, STACK = 1 << 16;
static struct Fiber { jmp_buf context; bool started; State state; double offered; char stack[STACK]; } fibers[MOST_THREADS];
static jmp_buf scheduler;
static void (*kernel)(unsigned long long);
static unsigned long long argument;

static void pause(State state) {
    fibers[threadIdx.x].state = state;
    if (!_setjmp(fibers[threadIdx.x].context)) _longjmp(scheduler, 1);
}

static void live() {
    for (;; pause(Finished)) kernel(argument);
}

static void resume(unsigned thread) {
    Fiber& fiber = fibers[threadIdx.x = thread];
    if (_setjmp(scheduler)) return;
    if (fiber.started) _longjmp(fiber.context, 1);
    fiber.started = true;
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {fiber.stack, 0, STACK};
    makecontext(&start, live, 0);
    setcontext(&start);
}

// Runs a warp until each thread has finished or is at a barrier, and tells whether any is at one.
static bool run_warp(unsigned first, unsigned flip) {
    for (;;) {
        unsigned count[4] = {};
        for (unsigned lane = 0; lane < 32; ++lane) {
            const unsigned thread = first + (lane ^ flip);
            if (fibers[thread].state != Finished) resume(thread);
            ++count[fibers[thread].state];
        }
        if (count[InShuffle] == 0) return count[AtBarrier] > 0;
        if (count[InShuffle] != 32) __builtin_trap();
    }
}
}

static void __syncthreads() { shim::pause(shim::AtBarrier); }

template <class T> static T __shfl_xor_sync(unsigned, T value, unsigned mask) {
    shim::fibers[threadIdx.x].offered = value;
    shim::pause(shim::InShuffle);
    const double received = shim::fibers[threadIdx.x ^ mask].offered;
    shim::pause(shim::InShuffle);
    return received;
}

extern "C" void emulate(void (*kernel)(unsigned long long), unsigned blocks, unsigned threads, unsigned long long table, bool backwards) {
    // The fibers and shared memory are static.
    static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&turn);
    shim::kernel = kernel;
    shim::argument = table;
    for (unsigned block = 0; block < blocks; ++block) {
        blockIdx.x = backwards ? blocks - 1 - block : block;
        for (unsigned thread = 0; thread < threads; ++thread) shim::fibers[thread].state = shim::Running;
        for (bool waiting = true; waiting;) {
            waiting = false;
            for (unsigned first = 0; first < threads; first += 32) {
                waiting |= shim::run_warp(backwards ? threads - 32 - first : first, backwards ? 31 : 0);
            }
        }
    }
    pthread_mutex_unlock(&turn);
}
