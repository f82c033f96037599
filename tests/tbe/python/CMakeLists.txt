# pytest runs on one core, so CTest runs the other tests beside it.
if(NOT EBBKV_SANITIZE)
  add_test(NAME pytest COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/run.sh ${PROJECT_BINARY_DIR})
  math(EXPR pytest_seconds "3 * ${test_seconds}")
  set_tests_properties(pytest PROPERTIES LABELS python TIMEOUT ${pytest_seconds})
  mark_slow(300 pytest)
endif()
