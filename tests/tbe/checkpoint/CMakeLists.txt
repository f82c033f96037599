add_library(storage_support STATIC job.c ranks.c)
target_link_libraries(storage_support PUBLIC test_support)

function(add_storage_test name)
  add_c_test(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE storage_support)
  # cmocka cannot unwind a failure on another thread or in a forked child.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT CMOCKA_TEST_ABORT=1)
endfunction()

add_storage_test(test_resume)
add_storage_test(test_damage)
add_storage_test(test_readers)
add_storage_test(test_kills)
add_storage_test(test_format)
target_compile_definitions(test_format PRIVATE FIXTURE="${CMAKE_CURRENT_SOURCE_DIR}/format-1")

add_library(io_hooks OBJECT io_hooks.c)
add_storage_test(test_reshard $<TARGET_OBJECTS:io_hooks>)
add_storage_test(test_restore $<TARGET_OBJECTS:io_hooks>)
add_storage_test(test_writes $<TARGET_OBJECTS:io_hooks>)
add_storage_test(test_full_disk $<TARGET_OBJECTS:io_hooks>)
add_storage_test(test_faults $<TARGET_OBJECTS:io_hooks> alloc_hooks.c)
foreach(call calloc aligned_alloc free mmap mremap munmap mprotect pthread_create)
  target_link_options(test_faults PRIVATE LINKER:--wrap=${call})
endforeach()

mark_slow(30 test_resume test_kills test_faults)
mark_slow(8 test_full_disk)
