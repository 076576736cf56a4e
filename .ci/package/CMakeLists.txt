# A user's project, which .ci/package.sh builds outside the checkout.
cmake_minimum_required(VERSION 3.16)
project(app C)

find_package(hive 0.1 REQUIRED)
add_executable(app main.c)
target_link_libraries(app PRIVATE hive::hive)
