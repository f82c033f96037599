if(Python3_FOUND AND NOT EBBKV_SANITIZE)
  add_test(NAME test_layers COMMAND Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/test_layers.py)
  set_tests_properties(test_layers PROPERTIES LABELS ci TIMEOUT 600)
endif()
