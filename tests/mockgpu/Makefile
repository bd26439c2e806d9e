# Builds the mock in the current folder. `run` calls it, with the site-packages of a torch as SITE.

HERE := $(dir $(abspath $(lastword $(MAKEFILE_LIST))))
TOOLKIT := $(shell nvcc --dryrun -c -x cu /dev/null 2>&1 | sed -n 's/^.. TOP=//p')
FLAGS := -std=c++20 -O2 -fPIC -fno-strict-aliasing -fwrapv -ffp-contract=off -frounding-math \
	-march=x86-64-v3 -fno-semantic-interposition -Wall -Wextra -Wno-restrict -Werror -MMD -MP \
	-isystem $(TOOLKIT)/include -isystem $(SITE)/nvidia/nccl/include
OBJECTS := $(filter-out mpi_watch.o,$(notdir $(patsubst %.cpp,%.o,$(wildcard $(HERE)src/*.cpp))))
REAL := $(wildcard $(SITE)/nvidia/*/lib/libcudart.so.* $(SITE)/nvidia/nccl/lib/libnccl.so.2)
ALIASES := libcudart.so libcudart.so.12 libcudart.so.13 libcuda.so libcuda.so.1 libnvidia-ml.so.1
# UCX's CUDA module loads only if these exist too.
UNUSED := cuMemAllocManaged cuMemExportToShareableHandle \
	cuMemGetAllocationPropertiesFromHandle cuMemImportFromShareableHandle cuMemPoolDestroy \
	cuMemPoolExportPointer cuMemPoolExportToShareableHandle cuMemPoolImportFromShareableHandle \
	cuMemPoolImportPointer cuMemPoolSetAccess cuMemRangeGetAttribute cuStreamAddCallback
METADATA := python/mockgpu-0.dist-info

.DELETE_ON_ERROR:
all: libmockgpu.so libmpi_watch.so $(ALIASES) $(METADATA)/entry_points.txt

ptx_decode.o ptx_run.o: FLAGS += -O3
%.o: $(HERE)src/%.cpp $(HERE)Makefile
	$(CXX) $(FLAGS) -c $<

# Whatever else the real libraries export is a fault, and returns "not supported".
lacking.o: $(REAL) $(HERE)Makefile
	{ echo 'int mockgpu_lacks(const char*, int);'; \
	  { nm -D --defined-only $(REAL) | sed -nE 's/.* [TW] ((__cuda|cuda|nccl)\w+).*/\1/p'; \
	    printf '%s\n' $(UNUSED); } | sort -u | \
	  sed -E 's/^nccl.*/& 5/; s/^\w+$$/& 801/' | \
	  sed -E 's/(.*) (.*)/__attribute__((weak)) int \1() { return mockgpu_lacks("\1", \2); }/'; \
	} | $(CC) -fPIC -x c -c -o $@ -

# Its symbols have no version, so they serve programs that were built for CUDA 12 and for 13.
libmockgpu.so: $(OBJECTS) lacking.o
	echo '{ global: cu*; __cuda*; nccl*; nvml*; mockgpu_*; local: *; };' > exports
	$(CXX) -shared -o new.so $^ -Wl,-soname,$@,--version-script=exports,-Bsymbolic -l:libzstd.so.1
	mv new.so $@

libmpi_watch.so: mpi_watch.o | libmockgpu.so
	$(CXX) -shared -o $@ $< -L. -lmockgpu

# Each is empty, has a real library's name and version, and leads to the mock.
$(ALIASES): | libmockgpu.so
	echo '$(subst -,_,$@) {};' > $@.version
	$(CC) -shared -o $@ -Wl,-soname,$@,--version-script=$@.version,--no-as-needed -L. -lmockgpu

# torch calls this entry point at the end of its own import.
$(METADATA)/entry_points.txt:
	mkdir -p $(METADATA)
	ln -sfn $(HERE) python/mockgpu
	printf 'Name: mockgpu\nVersion: 0\n' > $(METADATA)/METADATA
	printf '[torch.backends]\nmockgpu = mockgpu.operators:install\n' > $@

-include *.d
