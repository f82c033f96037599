add_library(storage_support STATIC job.c ranks.c)
target_link_libraries(storage_support PUBLIC test_support)

function(add_storage_test name)
  add_c_test(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE storage_support)
  # cmocka cannot unwind a failure on another thread or in a forked child.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT CMOCKA_TEST_ABORT=1)
endfunction()

add_storage_test(test_resume)
add_storage_test(test_kills)
add_storage_test(test_format)
target_compile_definitions(test_format PRIVATE FIXTURE="${CMAKE_CURRENT_SOURCE_DIR}/format-1")
