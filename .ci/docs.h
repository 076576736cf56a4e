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
extern hive_donor *donor;
extern hive_worker *worker;
extern hive_federation *federation;
extern hive_split *split;
extern hive_expert_host *host;
extern hive_bundle state;
extern hive_tensor *tensors, *parameters, *gradients, *moments;
extern size_t count, tensor_count, sample_count;
extern uint64_t step;
extern int rounds;

void run_optimizer(void);
size_t run_batch(uint64_t seed);
void train(double epochs);
void compute(const hive_expert_batch *batch);
hive_split_result perform(const hive_split_task *task);
