// Threads and scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

namespace regrow {

// Run on the OpenMP runtime that this loaded library uses. Returns whether it has one; if not, all work is serial.
bool share_openmp_of(const char* library);

// Call `task(context, i)` for each i below `count`, on any of `threads` threads.
void run_tasks(int64_t count, int threads, void (*task)(const void* context, int64_t i), const void* context);

template <class Task>
static void parallel_for(int64_t count, int threads, const Task& task) {
    run_tasks(count, threads, [](const void* context, int64_t i) { (*static_cast<const Task*>(context))(i); }, &task);
}

enum class Scratch { shared, local, staging };  // for all the tasks of a call; for one task; for its images

// This thread's buffer of that kind, aligned to a cache line and valid until it is asked for again. It is kept between
// calls, because faulting in fresh pages would take about as long as the arithmetic.
float* scratch(Scratch kind, size_t floats);

}  // namespace regrow
