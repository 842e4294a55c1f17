# Components: program (with its Python package) and development are installed by default, and
# libraries, which copies the shared libraries that the program needs, only when it is named.
# Each brings the licences of the code that it holds.
include(CMakePackageConfigHelpers)

set_target_properties(optbench PROPERTIES INSTALL_RPATH "$ORIGIN/../lib")
set_target_properties(optbench_optim PROPERTIES INSTALL_RPATH "$ORIGIN")
# A site's libraries, such as a conda environment's or an MPI's, stay where they were found.
set_target_properties(optbench optbench_optim PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)

if(SKBUILD)
  # A wheel has no links, and would store the library under both of its names.
  set_property(TARGET optbench_optim PROPERTY VERSION)
endif()

install(TARGETS optbench RUNTIME DESTINATION bin COMPONENT program)
install(TARGETS optbench_optim EXPORT optbench
        LIBRARY DESTINATION lib COMPONENT program NAMELINK_COMPONENT development
        INCLUDES DESTINATION include/optbench)
if(OPTBENCH_HAS_MPI)
  set_target_properties(optbench_mpi PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS optbench_mpi LIBRARY DESTINATION lib COMPONENT program)
endif()
install(DIRECTORY tools/python/optbench DESTINATION lib/python COMPONENT program
        PATTERN __pycache__ EXCLUDE)
install(FILES LICENSE DESTINATION share/doc/optbench COMPONENT program)

install(CODE "install_needed_libraries([[$<TARGET_FILE:optbench>]] [[$<TARGET_FILE:optbench_optim>]])"
        COMPONENT libraries EXCLUDE_FROM_ALL)

install(DIRECTORY lib/backend lib/comm lib/core lib/optim DESTINATION include/optbench/lib
        COMPONENT development FILES_MATCHING PATTERN *.h PATTERN mpi EXCLUDE)
install(DIRECTORY kernels ${PROJECT_BINARY_DIR}/include/generated DESTINATION include/optbench COMPONENT development
        FILES_MATCHING PATTERN *.h PATTERN *-inl.h EXCLUDE)
install(EXPORT optbench FILE optbench-config.cmake NAMESPACE optbench:: DESTINATION lib/cmake/optbench
        COMPONENT development)
write_basic_package_version_file(optbench-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/optbench-config-version.cmake DESTINATION lib/cmake/optbench
        COMPONENT development)
