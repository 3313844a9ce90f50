#include "base/runtime.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

namespace regrow {
namespace {

// What GCC turns `#pragma omp parallel` into. LLVM's and Intel's runtimes export it too. Calling it through a pointer
// needs no OpenMP to build, and cannot load a second runtime whose idle threads would spin against PyTorch's.
void (*gomp_parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags) = nullptr;

struct Queue {
    int64_t count;
    void (*task)(const void*, int64_t);
    const void* context;
    std::atomic<int64_t> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr error{};
};

void drain(void* data) {
    Queue& queue = *static_cast<Queue*>(data);
    try {
        for (int64_t i = queue.next++; i < queue.count; i = queue.next++) queue.task(queue.context, i);
    } catch (...) {
        if (!queue.failed.exchange(true)) queue.error = std::current_exception();
    }
}

struct Buffer {
    std::unique_ptr<void, void (*)(void*)> memory{nullptr, std::free};
    size_t bytes = 0;
};

}  // namespace

bool share_openmp_of(const char* library) {
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    gomp_parallel = handle ? reinterpret_cast<decltype(gomp_parallel)>(dlsym(handle, "GOMP_parallel")) : nullptr;
    return gomp_parallel != nullptr;
}

void run_tasks(int64_t count, int threads, void (*task)(const void*, int64_t), const void* context) {
    Queue queue{count, task, context};
    // Always the whole team, even for fewer tasks: GNU OpenMP ends the threads that a smaller team leaves out.
    if (gomp_parallel && threads > 1 && count > 1) {
        gomp_parallel(drain, &queue, threads, 0);
    } else {
        drain(&queue);
    }
    if (queue.error) std::rethrow_exception(queue.error);
}

float* scratch(Scratch kind, size_t floats) {
    // In a huge page a micro-panel spreads evenly over the sets of the second-level cache, and needs one TLB entry.
    constexpr size_t kHugePage = 2 << 20;
    thread_local Buffer buffers[3];
    Buffer& buffer = buffers[static_cast<int>(kind)];
    const size_t bytes = (floats * sizeof(float) / kHugePage + 1) * kHugePage;
    if (buffer.bytes < bytes) {
        buffer = Buffer{};
        void* memory = nullptr;
        if (posix_memalign(&memory, kHugePage, bytes) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
        madvise(memory, bytes, MADV_HUGEPAGE);
#endif
        buffer.memory.reset(memory);
        buffer.bytes = bytes;
    }
    float* const start = static_cast<float*>(buffer.memory.get());
#ifdef __SANITIZE_ADDRESS__  // or the rest of the buffer would hide an overrun
    ASAN_POISON_MEMORY_REGION(start, buffer.bytes);
    ASAN_UNPOISON_MEMORY_REGION(start, floats * sizeof(float));
#endif
    return start;
}

}  // namespace regrow
