// Deliberately empty. It is built into a library whose soname is MPICH's, libmpi.so.12.
//
// MVAPICH has MPICH's ABI under another soname. Once this is loaded beside it, code that was linked
// against MPICH, such as mpi4py's wheel, finds its dependency met and binds to MVAPICH's symbols.
