target_link_libraries(tiercel PRIVATE ${CMAKE_DL_LIBS})
set_source_files_properties(sum.cpp TARGET_DIRECTORY tiercel PROPERTIES COMPILE_OPTIONS -O3)

find_package(MPI 3.0 COMPONENTS C)
if(MPI_C_FOUND)
  add_subdirectory(mpi)
endif()
