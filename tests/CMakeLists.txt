# Each folder here with a CMakeLists.txt is one group of tests, and gives them its name as a label.

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_link_libraries(test_support PUBLIC ebbkv_core ${CMOCKA_LIBRARY})

# Builds NAME.c and any further sources into a test. Exit status 77 skips it.
function(add_c_test name)
  get_filename_component(group ${CMAKE_CURRENT_SOURCE_DIR} NAME)
  add_executable(${name} ${name}.c ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES LABELS ${group} SKIP_RETURN_CODE 77 TIMEOUT 600)
endfunction()

file(GLOB groups CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(group ${groups})
  get_filename_component(folder ${group} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
