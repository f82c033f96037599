add_library(configs OBJECT configs.c)

add_c_test(test_config_settings $<TARGET_OBJECTS:configs>)
add_c_test(test_config_errors $<TARGET_OBJECTS:configs>)
add_c_test(test_config_limits $<TARGET_OBJECTS:configs>)
target_link_options(test_config_limits PRIVATE LINKER:--wrap=calloc,--wrap=aligned_alloc)
add_c_test(test_config_units)

# A locale with a decimal comma, for the test that numbers do not depend on it.
find_program(LOCALEDEF localedef)
set(locale ${CMAKE_CURRENT_BINARY_DIR}/de_DE)
if(LOCALEDEF AND NOT EXISTS ${locale})
  execute_process(COMMAND ${LOCALEDEF} -i de_DE -f ISO-8859-1 ${locale} ERROR_QUIET)
endif()
target_compile_definitions(test_config_units PRIVATE LOCALE_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
