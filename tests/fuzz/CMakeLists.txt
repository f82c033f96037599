# libFuzzer harnesses. `make fuzz` runs them. In any other build each is replayed over its seeds.

set(EBBKV_FUZZ_SECONDS 600 CACHE STRING "How long each fuzzer runs")
add_custom_target(fuzzers)

# add_fuzzer(NAME [LIBRARIES...]) builds fuzz_NAME.c. Its seeds are in seeds/NAME/, where a finding
# goes too once it is fixed, and NAME.dict may list its words.
function(add_fuzzer name)
  set(program fuzz_${name})
  set(seeds ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE ${ARGN} ebbkv_core)
  add_dependencies(fuzzers ${program})
  if(EBBKV_SANITIZE MATCHES "fuzzer")
    target_link_options(${program} PRIVATE -fsanitize=fuzzer)
    set(corpus ${CMAKE_CURRENT_BINARY_DIR}/corpus/${name})
    file(MAKE_DIRECTORY ${corpus})
    file(GLOB dictionary ${name}.dict)
    list(TRANSFORM dictionary PREPEND -dict=)
    add_test(NAME ${program} COMMAND ${program} -max_total_time=${EBBKV_FUZZ_SECONDS} -timeout=30
                                     ${dictionary} ${corpus} ${seeds})
  else()
    target_sources(${program} PRIVATE replay.c)
    file(GLOB seed_files CONFIGURE_DEPENDS ${seeds}/*)
    add_test(NAME ${program} COMMAND ${program} ${seed_files})
  endif()
  math(EXPR time_limit "${EBBKV_FUZZ_SECONDS} + 600")
  set_tests_properties(${program} PROPERTIES LABELS fuzz TIMEOUT ${time_limit})
endfunction()

add_fuzzer(config)
add_fuzzer(manifest)
add_fuzzer(row)
if(TARGET bench_logs)
  add_fuzzer(logs bench_logs)
endif()
