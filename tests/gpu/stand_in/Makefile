# Builds the stand-in in OUT, against the real headers in CUDA_INCLUDE. With OUT/driver and
# OUT/toolkit on LD_LIBRARY_PATH, plait finds it in place of NVIDIA's libraries.
HERE := $(dir $(abspath $(lastword $(MAKEFILE_LIST))))
CORE := $(abspath $(HERE)../../../core)
LIBRARY := $(OUT)/driver/libcuda.so.1

# The thread sanitizer's calls go to the stand-in's own checks, and not to its usual library.
KERNEL_COMPILER := $(CXX) -std=c++17 -O1 -w -fPIC -shared -nostdlib -fsanitize=thread \
	--param=tsan-instrument-func-entry-exit=0 -fno-exceptions -include $(HERE)kernel_prelude.h

$(LIBRARY): $(wildcard $(HERE)*.cpp $(HERE)*.h) $(CORE)/backend/cuda/libraries.h
	rm -rf $(OUT)
	mkdir -p $(OUT)/driver $(OUT)/toolkit $(OUT)/kernels
	$(CXX) -std=c++20 -O2 -Wall -fPIC -shared -fno-semantic-interposition -Wl,-soname,libcuda.so.1 \
		-isystem $(CUDA_INCLUDE) -I$(CORE) -DSTAND_IN_CACHE='"$(OUT)/kernels"' \
		-DSTAND_IN_COMPILER='"$(KERNEL_COMPILER)"' -DSTAND_IN_LIBRARIES='"$@ -lm -lc"' \
		$(filter %.cpp,$^) -o $@
	ln -s $@ $(OUT)/toolkit/libnvrtc.so.13
	ln -s $@ $(OUT)/toolkit/libcublas.so.13
