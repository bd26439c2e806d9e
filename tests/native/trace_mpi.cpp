// Preloaded into ranks, as an MPI profiler is. It prints the receive buffer of each native call.

#include <dlfcn.h>

#include <cstdio>

using Word = void*;

#define TRACE(name, receive_buffer)                                                                \
  extern "C" int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g) {                    \
    dprintf(1, #name " %lu\n", reinterpret_cast<unsigned long>(receive_buffer));                   \
    return reinterpret_cast<decltype(&name)>(dlsym(RTLD_DEFAULT, "P" #name))(a, b, c, d, e, f, g); \
  }

TRACE(MPI_Allgather, d)
TRACE(MPI_Reduce_scatter_block, b)
TRACE(MPI_Allreduce, b)
