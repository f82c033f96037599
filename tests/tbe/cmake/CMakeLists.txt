function(add_script_test name)
  add_test(NAME ${name} COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/${name}.sh ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS cmake TIMEOUT 600
                       ENVIRONMENT "CC=${CMAKE_C_COMPILER};${mpi_test_environment}")
endfunction()

# Here for the sanitizers and the linters. test_install builds it as a user would.
add_executable(example_trainer ${PROJECT_SOURCE_DIR}/docs/examples/trainer.c)
target_link_libraries(example_trainer PRIVATE ebbkv)

if(EBBKV_SANITIZE)
  add_test(NAME example_trainer COMMAND example_trainer)
  set_tests_properties(example_trainer PROPERTIES LABELS cmake)
else()
  add_script_test(test_install ${PROJECT_BINARY_DIR} ${CMAKE_INSTALL_LIBDIR})
  add_script_test(test_packages)
endif()
mark_slow(10 example_trainer test_install)
