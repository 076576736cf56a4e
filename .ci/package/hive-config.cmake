# find_package(hive) gives the target hive::hive. Define HIVE_IMPLEMENTATION in one source file.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

if(NOT TARGET hive::hive)
    get_filename_component(hive_INCLUDE_DIR "${CMAKE_CURRENT_LIST_DIR}/../../../include" ABSOLUTE)
    add_library(hive::hive INTERFACE IMPORTED)
    set_target_properties(hive::hive PROPERTIES
        INTERFACE_INCLUDE_DIRECTORIES "${hive_INCLUDE_DIR}"
        INTERFACE_LINK_LIBRARIES Threads::Threads)
endif()
