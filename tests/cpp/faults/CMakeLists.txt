add_executable(fault_tests attempt.cpp cut_off_save_test.cpp faults_test.cpp scenario.cpp
                           system_calls.cpp unsynced.cpp)
target_compile_options(fault_tests PRIVATE -O1 -U_FORTIFY_SOURCE)
target_link_libraries(fault_tests PRIVATE test_support GTest::gtest_main nlohmann_json::nlohmann_json
                                          ${CMAKE_DL_LIBS})
# The C++ library and libcurl have to reach the program's versions of the system's calls too.
set_target_properties(fault_tests PROPERTIES ENABLE_EXPORTS ON)
add_test(NAME faults COMMAND fault_tests)
# It restarts the S3 server, which the store's tests use.
set_tests_properties(faults PROPERTIES RESOURCE_LOCK s3_server COST 50)
