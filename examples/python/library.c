// The shared library that the package loads with ctypes.
#define HIVE_IMPLEMENTATION
#include "hive.h"
