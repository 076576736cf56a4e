// What a fragment of C in the docs may use without declaring it. See docs.py.

#include "../hive.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

extern hive_node *node;
extern hive_error error;
extern hive_averager *averager;
extern hive_service *service;
extern hive_tensor *tensors;
extern size_t tensor_count;
