# Each x86 variant is compiled for its own instruction set, and runs only where kernels.c finds it.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()
if(EBBKV_SANITIZE)
  set(sanitizer_flags -DSANITIZED_BUILD -O2)
endif()
foreach(variant avx512 avx2 neon portable)
  set_property(SOURCE ${CMAKE_CURRENT_LIST_DIR}/${variant}.c TARGET_DIRECTORY ebbkv_core
               APPEND PROPERTY COMPILE_OPTIONS ${${variant}_flags} ${sanitizer_flags})
endforeach()
