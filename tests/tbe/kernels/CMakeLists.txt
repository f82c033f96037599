add_library(kernel_fixture OBJECT fixture.c)
foreach(name test_dispatch test_sums test_update test_initialize test_rounding test_tuner)
  add_c_test(${name} $<TARGET_OBJECTS:kernel_fixture>)
endforeach()

function(add_emulated_test name)
  add_test(NAME ${name} COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/emulate.sh ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS kernels SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

# A sanitizer's shadow memory does not fit under qemu-user.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT EBBKV_SANITIZE)
  add_emulated_test(kernels_on_neon neon ${CMAKE_CURRENT_BINARY_DIR}/neon)
  add_emulated_test(dispatch_without_avx Nehalem $<TARGET_FILE:test_dispatch> portable)
  add_emulated_test(dispatch_without_avx512 Haswell $<TARGET_FILE:test_dispatch> avx2)
endif()
mark_slow(20 kernels_on_neon)
mark_ci_only(kernels_on_neon)
